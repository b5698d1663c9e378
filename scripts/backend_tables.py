"""Rewrite the manual's generated tables from the backends' declarations: `python scripts/backend_tables.py`."""

import re
import sys
from pathlib import Path

from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.checks import FLOATS
from flash_attn_compat._core.delta_rule.op import DELTA_RULE

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "backends.md"
OPS = {"attention": ATTENTION, "delta rule": DELTA_RULE}
MAKE_TARGETS = {
    "flash_attn": "test-flash",
    "tilelang": "test-tilelang",
    "npu": "test-npu",
    "cpu": "test test-builds",
    "torch": "test",
    "triton": "test-triton",
    "vanilla": "test",
    "fla": "test-fla",
}
COLUMNS = [
    "T4",
    "A100",
    "A100 + FA2",
    "H100",
    "H100 + FA3",
    "B200 + FA4",
    "RTX5090",
    "MI300",
    "MI300 + FA2",
    "B580",
    "MPS",
]


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def support(family, features):
    def marks(title, has):
        return [title, *("yes" if has(backend) else "" for backend in family)]

    rows = [
        ["devices", *(", ".join(backend.devices or ["any"]) for backend in family)],
        *(marks(str(dtype).removeprefix("torch."), lambda b, dtype=dtype: dtype in b.dtypes) for dtype in FLOATS),
        *(marks(feature.title, lambda b, name=name: name in b.features) for name, feature in features.items()),
    ]
    return table(["", *(f"`{backend.name}`" for backend in family)], rows)


def evidence():
    rows = [
        [f"`{backend.name}`", title, backend.verified, f"`make {MAKE_TARGETS[backend.name]}`"]
        for title, op in OPS.items()
        for backend in op.backends
    ]
    return table(["Backend", "Operator", "What has run", "To repeat it"], rows)


def kernels():
    sys.path.insert(0, str(ROOT))
    from tests.support.machines import COMMON_CALLS, machine

    columns = []
    for title in COLUMNS:
        gpu, *packages = title.split(" + ")
        with machine(gpu, triton=True, cudnn=True, **{name.lower(): True for name in packages}) as here:
            columns.append([here.kernel(**call) for call in COMMON_CALLS.values()])
    return table(["", *COLUMNS], zip(COMMON_CALLS, *columns, strict=True))


def updated(page):
    def section(match):
        if match[2] == "kernels":
            return f"{match[1]}\n{kernels()}\n{match[3]}"
        if match[2] == "evidence":
            return f"{match[1]}\n{evidence()}\n{match[3]}"
        op = OPS[match[2]]
        return f"{match[1]}\n{support(op.backends, op.reference.all_features)}\n{match[3]}"

    return re.sub(r"(<!-- generated: (.+?) -->).*?(<!-- end -->)", section, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
