"""flash-attn 1's functions and modules, and its Triton kernel's bias."""

from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat import flash_attn_interface as interface
from flash_attn_compat import flash_attn_triton
from flash_attn_compat.flash_attention import FlashAttention, FlashMHA
from tests.support.attention.oracle import attention
from tests.support.formulas import assert_same, leaves


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def from_the_start(q, k, causal):
    mask = torch.ones(len(q), len(k), dtype=torch.bool)
    return mask.tril() if causal else mask


def each(q, k, v, lengths_q, lengths_k, causal, scale=None):
    sequences = zip(q.split(lengths_q), k.split(lengths_k), v.split(lengths_k), strict=True)
    return [attention(q, k, v, from_the_start(q, k, causal), scale) for q, k, v in sequences]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths_k", [[3, 0, 5, 2], [6, 2, 2, 0], [4, 1, 7, 2]], ids=str)
def test_the_causal_mask_starts_at_the_first_key(lengths_k, causal):
    lengths_q = [3, 0, 5, 2]
    q, kv = leaves((10, 2, 8), (sum(lengths_k), 2, 2, 8))
    actual = interface.flash_attn_unpadded_kvpacked_func(
        q, kv, offsets(lengths_q), offsets(lengths_k), 5, 7, 0.0, 0.3, causal
    )
    expected = torch.cat([out for out, _ in each(q, *kv.unbind(1), lengths_q, lengths_k, causal, 0.3)])
    assert_same(actual, expected, [q, kv])


def test_the_lse_has_a_batch_axis():
    (qkv,), lengths = leaves((8, 3, 2, 8)), [3, 5]
    out, lse, _ = interface.flash_attn_unpadded_qkvpacked_func(qkv, offsets(lengths), 5, 0.0, return_attn_probs=True)
    assert lse.shape == (2, 2, 16)
    for row, (_, expected) in zip(lse, each(*qkv.unbind(1), lengths, lengths, False), strict=True):
        assert_close(row[:, : expected.shape[1]].float(), expected.float())
    assert_close(interface.flash_attn_unpadded_qkvpacked_split_func(qkv, offsets(lengths), 3, 5, 1, 0.0), out)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_mha(causal):
    module, (x,) = FlashMHA(16, 2, attention_dropout=0.5, causal=causal).double().eval(), leaves((2, 5, 16))
    assert list(module.state_dict()) == ["Wqkv.weight", "Wqkv.bias", "out_proj.weight", "out_proj.bias"]
    for mask in None, torch.tensor([[1, 0, 1, 1, 0], [1, 1, 1, 1, 1]]).bool():
        kept = torch.ones(2, 5, dtype=torch.bool) if mask is None else mask
        qkv, lengths = module.Wqkv(x)[kept].view(-1, 3, 2, 8), kept.sum(1).tolist()
        context = torch.cat([out for out, _ in each(*qkv.unbind(1), lengths, lengths, causal)])
        expected = module.out_proj(torch.zeros_like(x).index_put((kept,), context.flatten(1)))
        assert_same(module(x, mask)[0], expected, [x, *module.parameters()])
        assert_close(FlashAttention()(qkv, None, causal, offsets(lengths), 5), (context, None))
    with pytest.raises(NotImplementedError, match="need_weights"):
        module(x, need_weights=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("bias_shape", [None, (1, 3, 1, 6), (2, 1, 4, 6)], ids=str)
def test_the_bias(bias_shape, causal):
    inputs = q, kv, *bias = leaves((2, 4, 3, 8), (2, 6, 2, 3, 8), *filter(None, [bias_shape]))
    scores = 0.3 * torch.einsum("bqhd,bkhd->bhqk", q, kv[:, :, 0]) + sum(bias)
    weights = scores.masked_fill(~from_the_start(q[0], kv[0], causal), -torch.inf).softmax(-1)
    actual = flash_attn_triton.FlashAttnKVPackedFunc.apply(q, kv, bias[0] if bias else None, causal, 0.3)
    assert_same(actual, torch.einsum("bhqk,bkhd->bqhd", weights, kv[:, :, 1]), inputs)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.3])
@pytest.mark.parametrize("seqlen_k", [2, 4, 6])
@pytest.mark.parametrize("biased", [False, True])
def test_a_causal_call_takes_any_scale_and_lengths(biased, seqlen_k, scale):
    inputs = q, k, v = leaves((1, 4, 2, 8), (1, seqlen_k, 2, 8), (1, seqlen_k, 2, 8))
    scores = (scale * torch.einsum("bqhd,bkhd->bhqk", q, k)).masked_fill(~from_the_start(q[0], k[0], True), -torch.inf)
    actual = flash_attn_triton.flash_attn_func(q, k, v, q.new_zeros(1, 1, 1, seqlen_k) if biased else None, True, scale)
    assert_same(actual, torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), inputs)


def test_a_call_with_a_bias_is_cast_and_checked_like_one_without():
    q, bias = torch.randn(1, 4, 2, 8), torch.zeros(1, 1, 1, 4)
    with torch.autocast("cpu"):
        assert flash_attn_triton.flash_attn_func(q, q, q, bias).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="q has dtype"):
        flash_attn_triton.flash_attn_func(q.long(), q, q, bias)
    with pytest.raises(TypeError, match="softmax_scale is 'big'"):
        flash_attn_triton.flash_attn_func(q, q, q, bias, softmax_scale="big")


def test_an_fp32_bias_keeps_its_precision():
    qkv, bias = torch.randn(1, 6, 3, 2, 8).bfloat16(), torch.randn(1, 2, 1, 6)
    function = flash_attn_triton.flash_attn_qkvpacked_func
    assert_close(function(qkv, bias + 200), function(qkv.double(), bias.double()).bfloat16())
    assert_close(function(qkv.float(), None, True), function(qkv.float(), 0 * bias, True))
    with pytest.raises(ValueError, match="bias has shape"):
        function(qkv, bias[0])
