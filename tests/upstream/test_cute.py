"""FlashAttention-4's functions."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat.cute import TensorwiseScales, flash_attn_func, flash_attn_varlen_func, interface
from tests.support.attention.oracle import attention, visible
from tests.support.formulas import assert_same, leaves

CU_Q, CU_K = torch.tensor([[0, 2, 5], [0, 4, 9]], dtype=torch.int32)


def test_values_and_gradients_of_the_output_and_the_lse():
    inputs = q, k, v, sinks = leaves((1, 4, 4, 8), (1, 6, 2, 8), (1, 6, 2, 8), 4, dtype=torch.float32)
    out, lse = flash_attn_func(q, k, v, window_size=(None, 1), learnable_sink=sinks, softcap=2.0)
    expected = attention(q[0], k[0], v[0], visible(4, 6, window=(-1, 1)), softcap=2.0, sinks=sinks)
    assert_same((out[0], lse[0]), [x.float() for x in expected], inputs)
    assert flash_attn_func(q.detach(), k.detach(), v.detach())[1] is None


def test_ragged_and_paged_keys():
    q, (k, v) = torch.randn(5, 2, 8), torch.randn(2, 9, 1, 8)
    pairs = (slice(0, 2), slice(0, 4)), (slice(2, 5), slice(4, 9))
    outs, lses = zip(*(attention(q[i], k[j], v[j], visible(len(q[i]), len(k[j]), True)) for i, j in pairs), strict=True)
    expected, options = (torch.cat(outs).float(), torch.cat(lses, 1).float()), {"causal": True, "return_lse": True}
    assert_close(flash_attn_varlen_func(q, k, v, cu_seqlens_q=CU_Q, cu_seqlens_k=CU_K, **options), expected)
    pages = (torch.cat([x, x[:3]]).view(3, 4, 1, 8) for x in (k, v))
    paging = {"page_table": torch.tensor([[0, 0], [1, 2]], dtype=torch.int32), "seqused_k": CU_K.diff()}
    assert_close(flash_attn_varlen_func(q, *pages, cu_seqlens_q=CU_Q, **paging, **options), expected)
    # The orders of the first betas, and of the copy in flash-attn 2.8.
    assert_close(flash_attn_varlen_func(q, k, v, CU_Q, CU_K, 3, 5, **options), expected)
    assert_close(flash_attn_varlen_func(q, k, v, CU_Q, CU_K, None, CU_K.diff(), **options), expected)


@pytest.mark.parametrize("ragged", [False, True])
def test_the_private_passes(ragged):
    inputs = q, k, v = leaves((4, 4, 8), (6, 2, 8), (6, 2, 8), dtype=torch.float32)
    expected, expected_lse = attention(q, k, v, visible(4, 6, True, window=(2, -1)), softcap=2.0)
    dout = torch.randn(4, 4, 8)
    options = {"causal": True, "window_size_left": 2, "window_size_right": None, "softcap": 2.0}
    if ragged:
        options |= {"cu_seqlens_q": torch.tensor([0, 4]), "cu_seqlens_k": torch.tensor([0, 6])}
    shaped = (lambda x: x.float()) if ragged else (lambda x: x.float()[None])
    qkv = [shaped(x) for x in inputs]

    out, lse = interface._flash_attn_fwd(*qkv, **options)  # the inputs require gradients, so there is an LSE
    assert not out.requires_grad
    assert_close((out, lse), (shaped(expected), shaped(expected_lse)))
    buffers = {"out": torch.empty_like(out), "lse": torch.empty_like(lse)}
    interface._flash_attn_fwd(*(x.detach() for x in qkv), **buffers, **options)
    assert_close(buffers, {"out": out, "lse": lse})

    dk = torch.empty_like(qkv[1])
    dq, _, dv = interface._flash_attn_bwd(*qkv, out, shaped(dout), lse, dk=dk, **options)
    assert_close([dq, dk, dv], [shaped(x) for x in torch.autograd.grad(expected, inputs, dout)])
    with pytest.raises(ValueError, match=r"^out "):
        interface._flash_attn_fwd(*qkv, out=torch.empty(2, *out.shape), **options)


def test_the_dense_order_before_qv():
    q, k, v = torch.randn(3, 1, 4, 2, 8)
    assert_close(flash_attn_func(q, k, v, 0.3, True), flash_attn_func(q, k, v, softmax_scale=0.3, causal=True))
    assert_close(flash_attn_func(q, k, v, None, True), flash_attn_func(q, k, v, causal=True))


def test_latent_attention_has_the_heads_last_in_its_lse():
    q, qv, k, v = torch.randn(1, 3, 2, 8), torch.randn(1, 3, 2, 16), torch.randn(1, 5, 1, 8), torch.randn(1, 5, 1, 16)
    for given, joined in ((q, k), (torch.cat([q, qv], -1), torch.cat([k, v], -1))), ((None, None), (qv, v)):
        out, lse = attention(joined[0][0], joined[1][0], v[0], visible(3, 5))
        assert_close(flash_attn_func(*given, v, qv, return_lse=True), (out[None].float(), lse.T[None].float()))


def test_scales_and_combining():
    (q, k, v), two = torch.randn(3, 1, 4, 2, 8), torch.full((1, 2), 2.0)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    whole = flash_attn_func(q, k.float(), 2 * v.float(), softmax_scale=0.4)[0]
    scales = TensorwiseScales(k=two, v=two)
    parts = [
        flash_attn_func(q, k[:, i::2], v[:, i::2], softmax_scale=0.2, scales=scales, return_lse=True) for i in (0, 1)
    ]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    assert_close(interface.flash_attn_combine(outs, lses.mT, return_lse=False), (whole, None))


@pytest.mark.parametrize(
    "name",
    ["gather_kv_indices", "score_mod", "mask_mod", "aux_tensors", "block_sparse_tensors", "scales", "learnable_sink"],
)
def test_what_cannot_be_honoured_is_named(name):
    with pytest.raises((NotImplementedError, TypeError), match=f"^{name} "):
        flash_attn_func(*torch.ones(3, 1, 4, 2, 8), **{name: [print]})


def test_the_private_forward_pass_shows_its_options():
    shown = inspect.signature(interface._flash_attn_fwd).parameters
    assert {"return_lse", "cu_seqlens_q", "max_seqlen_q", "window_size_left"} <= shown.keys()
