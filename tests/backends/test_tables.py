import runpy
from pathlib import Path

from flash_attn_compat.core.attention.op import ATTENTION
from flash_attn_compat.core.delta_rule.op import DELTA_RULE

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "backend_tables.py"))
PAGE = SCRIPT["PAGE"].read_text(encoding="utf-8")


def test_the_page_is_up_to_date():
    assert SCRIPT["updated"](PAGE) == PAGE, "run: python scripts/backend_tables.py"


def test_each_backend_says_how_it_was_verified():
    for backend in (*ATTENTION.backends, *DELTA_RULE.backends):
        assert backend.verified and f"| `{backend.name}` | {backend.verified} |" in PAGE
