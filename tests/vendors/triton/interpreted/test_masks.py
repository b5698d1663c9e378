"""What masks cost, and what the conformance cases are too small or too well-formed to reach."""

from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.triton import launch
from tests.support.attention import MASK_CASES, Case, run

TOKENS, DOCUMENT = 512, 128
_DOCUMENT_OF = torch.arange(TOKENS) // DOCUMENT
_SAME = _DOCUMENT_OF[:, None] == _DOCUMENT_OF
DOCUMENTS = {
    "attn_mask": {"attn_mask": _SAME},
    "attn_bias": {"attn_bias": torch.zeros(TOKENS, TOKENS).masked_fill(~_SAME, -torch.inf)},
    "key_ranges": {"key_ranges": torch.stack([_DOCUMENT_OF, _DOCUMENT_OF + 1], -1)[None] * DOCUMENT},
    "block_mask": {"block_mask": torch.eye(TOKENS // DOCUMENT, dtype=torch.bool)[None, None], "block_size": DOCUMENT},
    "block_indices": {"block_indices": _DOCUMENT_OF.view(1, -1, 1, 1), "block_size": DOCUMENT},
}


@pytest.mark.parametrize("form", DOCUMENTS)
def test_hidden_tiles_are_skipped_and_visible_ones_skip_the_mask(form, interpret):
    interpreter = interpret(processors=1)
    q, k, v = (torch.randn(1, TOKENS, 1, 16).half().requires_grad_() for _ in "qkv")
    fa.flash_attn_func(q, k, v, **DOCUMENTS[form], backend="triton").sum().backward()
    # The forward pass has two products, that for dq three, and that for dk and dv four.
    assert interpreter.products == 9 * TOKENS * DOCUMENT * 16
    assert "is_visible" not in interpreter.called


@pytest.mark.parametrize("name", ["attn-mask-documents", "key-ranges-spans", "attn-bias-blocks"])
def test_lists_that_would_be_too_long_hold_runs_of_tiles(name, interpret, monkeypatch):
    interpret()
    monkeypatch.setattr(launch, "MOST_VISITS", 2)
    run(MASK_CASES[name], "triton", torch.float16, may_decline=False)


@pytest.mark.parametrize("options", [{}, {"key_ranges": "spans"}, {"layout": "varlen", "tail": 3}], ids=str)
def test_rows_are_split_where_there_are_few_keys(options, interpret):
    interpreter = interpret(processors=100)
    case = replace(Case(lengths=((130, 140),), heads=(8, 1), head_dim=16, causal=True), **options)
    run(case, "triton", torch.float16, may_decline=False)
    assert dict(interpreter.launched)["key_gradients"][1] == 2


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("keys", [40, 600], ids=["whole", "split"])
def test_a_row_whose_bias_swamps_every_score_is_an_average(hidden, keys, interpret):
    """Models write such a bias for their padding."""
    interpret(processors=100)
    bias = torch.zeros(3, keys).index_fill(0, torch.tensor(1), hidden).requires_grad_()
    inputs = [torch.randn(1, n, 1, 16).requires_grad_() for n in (3, keys, keys)]
    results = []
    for backend in "triton", "vanilla":
        out = fa.flash_attn_func(*inputs, attn_bias=bias, backend=backend)
        results.append([out, *torch.autograd.grad(out.square().sum(), [*inputs, bias])])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(results[0][0][:, 1], inputs[2].mean(1))
