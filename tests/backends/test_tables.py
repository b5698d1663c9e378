"""What the tables of docs/backends.md promise is what happens. `python scripts/backend_tables.py` rewrites them."""

import re
from pathlib import Path

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from tests.support.attention import CASES, prepare
from tests.support.machines import COMMON_CALLS, machine

PAGE = (Path(__file__).parents[2] / "docs" / "backends.md").read_text(encoding="utf-8")
# A case that asks for nothing else that a backend might lack.
EXAMPLES = {
    "window_size": "window-left", "attention_chunk": "chunk", "softcap": "softcap", "alibi_slopes": "alibi",
    "s_aux": "sinks", "a paged cache (block_table)": "decode-pages-16", "an int8 cache": "decode-int8-token",
    "qv": "qv", "descaling": "decode-descales", "block_mask": "mask-plain",
}  # fmt: skip


def columns(section):
    """The first table of a section, as {column: {row: cell}}."""
    lines = re.search(rf"<!-- generated: {section} -->\n((?:\|.*\n)+)", PAGE)[1].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return {title: {row[0]: row[index] for row in rows} for index, title in enumerate(header) if index}


@pytest.mark.parametrize("feature", EXAMPLES)
def test_a_feature_is_served_where_the_table_says_so(feature):
    call, kwargs = prepare(CASES[EXAMPLES[feature]], torch.float32, lse=False)
    for backend in "cpu", "torch", "vanilla":
        served = fa.explain(call.fn, **kwargs, backend=backend).backend is not None
        assert served == (columns("attention")[backend][feature] == "yes"), backend


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the table assumes PyTorch's newer operators")
@pytest.mark.parametrize(("title", "promised"), columns("kernels").items(), ids=columns("kernels"))
def test_each_call_gets_the_kernel_in_the_table(title, promised):
    gpu, *packages = title.split(" + ")
    with machine(gpu, triton=True, cudnn=True, **{name.lower(): True for name in packages}) as here:
        assert {name: here.kernel(**COMMON_CALLS[name]) for name in promised} == promised


def test_each_backend_says_how_it_was_verified():
    for backend in (*ATTENTION.backends, *DELTA_RULE.backends):
        assert backend.verified and re.search(rf"`{backend.name}` .* {re.escape(backend.verified)} \|", PAGE)
