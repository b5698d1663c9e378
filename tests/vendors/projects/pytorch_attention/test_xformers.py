"""Under `run --with xformers`. run.sh runs this without the real package, and then beside it."""

from unittest import mock

import pytest
import torch
import xformers.ops
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from flash_attn_compat import explain
from flash_attn_compat._integrations.siblings.xformers import helpers, masks
from tests.support.xformers_masks import KEYS, MASKS, QUERIES

from ..harness import load

needs_real = pytest.mark.skipif(xformers.ops.SwiGLU is helpers.SwiGLU, reason="this compares with the real package")


def materialized(q, k, v, mask):
    bias = None if mask is None else mask.materialize((len(q), q.shape[2], q.shape[1], k.shape[1]))
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), bias).transpose(1, 2).contiguous()


@needs_real
@pytest.mark.parametrize("name", MASKS)
def test_the_masks_mean_what_the_real_ones_do(name):
    ours, real = MASKS[name](masks), MASKS[name](xformers.ops.fmha.attn_bias)
    assert type(ours).__name__ == type(real).__name__
    assert_close(*(mask.materialize((1, 2, QUERIES, KEYS), torch.bfloat16) for mask in (ours, real)))
    qkv = [torch.randn(1, tokens, 2, 8) for tokens in (QUERIES, KEYS, KEYS)]
    assert_close(xformers.ops.memory_efficient_attention(*qkv, real), materialized(*qkv, real))


@needs_real
def test_a_real_mask_of_a_class_that_we_lack():
    mask = xformers.ops.fmha.attn_bias.BlockDiagonalGappyKeysMask.from_seqlens([4, 5], [0, 6, 12], [3, 5])
    qkv = [torch.randn(1, tokens, 2, 8) for tokens in (QUERIES, KEYS, KEYS)]
    assert_close(xformers.ops.memory_efficient_attention(*qkv, mask), materialized(*qkv, mask))


@needs_real
@pytest.mark.parametrize("packed", [False, True])
def test_swiglu(packed):
    ours, real = (kind(8, 6, 4, _pack_weights=packed) for kind in (helpers.SwiGLU, xformers.ops.SwiGLU))
    ours.load_state_dict(real.state_dict())
    x = torch.randn(3, 8)
    assert_close(ours(x), real(x))


@pytest.mark.parametrize("window", [None, 4])
def test_mistral_inference_generates(window):
    mistral = load("mistral_inference.generate")
    arguments = load("mistral_inference.args").TransformerArgs(32, 2, 8, 16, 4, 2, 1e-5, 50, 2, sliding_window=window)
    model = mistral.Transformer(arguments)

    def generate():
        prompts = [[1, 2, 3, 4, 5, 6, 7], [8, 9, 10, 11, 12]]
        return mistral.generate(prompts, model, max_tokens=4, temperature=0, chunk_size=4)

    assert explain(generate).backend == "cpu"
    reference = mock.patch("mistral_inference.transformer_layers.memory_efficient_attention", materialized)
    with reference, mock.patch("torch.empty", torch.zeros):  # the reference multiplies the cache's unused slots by zero
        expected = generate()
    assert_close(generate(), expected, atol=1e-5, rtol=1e-5)
