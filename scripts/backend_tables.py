"""Rewrite the tables of docs/backends.md from the backends' declarations: `python scripts/backend_tables.py`."""

import re
from pathlib import Path

from flash_attn_compat.core.attention.op import ATTENTION
from flash_attn_compat.core.checks import FLOATS
from flash_attn_compat.core.delta_rule.op import DELTA_RULE

PAGE = Path(__file__).parents[1] / "docs" / "backends.md"
OPS = {"attention": ATTENTION, "delta rule": DELTA_RULE}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def tables(family, features):
    def marks(title, has):
        return [title, *("yes" if has(backend) else "" for backend in family)]

    rows = [
        ["devices", *(", ".join(backend.devices or ["any"]) for backend in family)],
        *(marks(str(dtype).removeprefix("torch."), lambda b, dtype=dtype: dtype in b.dtypes) for dtype in FLOATS),
        *(marks(feature.title, lambda b, name=name: name in b.features) for name, feature in features.items()),
    ]
    names = [f"`{backend.name}`" for backend in family]
    evidence = zip(names, (backend.verified for backend in family), strict=True)
    return f"{table(['', *names], rows)}\n\n{table(['Backend', 'How it was verified'], evidence)}"


def updated(page):
    def section(match):
        op = OPS[match[2]]
        return f"{match[1]}\n{tables(op.backends, op.reference.all_features)}\n{match[3]}"

    return re.sub(r"(<!-- generated: (.+?) -->).*?(<!-- end -->)", section, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
