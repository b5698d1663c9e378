import runpy
from pathlib import Path

from flash_attn_compat import backends
from flash_attn_compat.backends import delta_rule_order as linear_backends

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "backend_tables.py"))
PAGE = SCRIPT["PAGE"].read_text(encoding="utf-8")


def test_the_page_is_up_to_date():
    assert SCRIPT["updated"](PAGE) == PAGE, "run: python scripts/backend_tables.py"


def test_each_backend_says_how_it_was_verified():
    for backend in (*backends.load_all(), *linear_backends.load_all()):
        assert backend.verified and f"| `{backend.name}` | {backend.verified} |" in PAGE


def test_a_changed_declaration_changes_the_page(monkeypatch):
    backend = backends.load("torch")
    monkeypatch.setattr(backend, "features", backend.features - {"causal"})
    changed = set(SCRIPT["updated"](PAGE).splitlines()) - set(PAGE.splitlines())
    assert any(line.startswith("| causal |") for line in changed)
