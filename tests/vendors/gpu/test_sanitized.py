"""One call of each of our own kernels, for compute-sanitizer to watch."""

import pytest
import torch

from tests.support.attention import CASES, MASK_CASES, prepare, run
from tests.vendors.gpu import card

NAMES = {
    "triton": [
        "decode-pages-16",
        "causal",
        "varlen-everything",
        "decode-int4-token-pages",
        "decode-rotary",
        "all-masks",
    ],
    "tilelang": ["mask-large-blocks", "indices-varlen"],
}
CALLS = [(name, backend) for backend in card.backends() for name in NAMES.get(backend, ())]


@pytest.mark.parametrize(("name", "backend"), CALLS[: 1 if card.REHEARSAL else None])
def test_kernels(name, backend):
    run((CASES | MASK_CASES)[name], backend, torch.bfloat16, card.DEVICE)


@pytest.mark.parametrize("backend", {"triton"}.intersection(card.backends()))
def test_wrong_pages_and_lengths(backend):
    call, kwargs = prepare(CASES["decode-pages-16"], torch.bfloat16, card.DEVICE, lse=False)
    kwargs["block_table"].random_(-(2**31), 2**31 - 1)
    kwargs["cache_seqlens"].copy_(torch.tensor([2**31 - 1, -1, -(2**31), 10**6]))
    out = call.fn(**kwargs, backend=backend).cpu()
    assert not out[1:3].any(), "a negative length counts as zero"
