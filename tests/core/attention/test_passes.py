"""The private forward and backward functions."""

import math

import pytest
import torch
from torch.testing import assert_close

import flash_attn_compat as fa
from flash_attn_compat import fa3
from flash_attn_compat.flash_attn_interface import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)
from tests.support.training_calls import CALLS, dense, paged

PLAIN = (0.0, 0.3, False, -1, -1, 0.0, None)


def nans(*tensors):
    return [torch.full_like(x, math.nan) for x in tensors]


def test_backward_uses_the_output_and_lse_of_more_keys_than_it_holds():
    q, k, v = inputs = CALLS["dense"].inputs(19, True)
    out, lse, _, _ = _flash_attn_forward(q, k, v, *PLAIN, False)
    dout = torch.randn_like(out)
    dq, dk, dv = nans(torch.stack([q, q]), k, v)
    for part, keys in enumerate([slice(0, 7), slice(7, None)]):
        buffers = dq[part], dk[:, keys], dv[:, keys]
        softmax_d = _flash_attn_backward(dout, q, k[:, keys], v[:, keys], out, lse, *buffers, *PLAIN, False)
    want = torch.autograd.grad(fa.flash_attn_func(q, k, v, softmax_scale=0.3), inputs, dout)
    assert_close((dq.sum(0), dk, dv), want)
    assert softmax_d.shape == (3, 6, 128)
    assert_close(softmax_d[..., :19], (out * dout).sum(-1).mT)


def test_varlen_passes_equal_autograd_with_every_option():
    q, k, v, _, _ = CALLS["varlen"].inputs(19, True)
    cu_q, cu_k = torch.tensor([0, 9, 9, 17], dtype=torch.int32), torch.tensor([0, 4, 8, 18], dtype=torch.int32)
    lengths, slopes = (cu_q, cu_k, 9, 10), torch.rand(6)
    options = (*lengths, 0.25, 0.3, True, 5, -1, 2.0, slopes)
    torch.manual_seed(0)
    out, lse, mask, state = _flash_attn_varlen_forward(q, k, v, *options, True)
    torch.manual_seed(0)
    want = fa.flash_attn_varlen_func(q, k, v, *lengths, 0.25, 0.3, True, (5, -1), 2.0, slopes, False, True)
    assert_close((out, lse, mask), want)
    assert lse[:, :5].eq(math.inf).all()

    dout, grads = torch.randn_like(out), nans(q, k, v)
    softmax_d = _flash_attn_varlen_backward(dout, q, k, v, out, lse, *grads, *options, False, state)
    for grad, exact, end in zip(grads, torch.autograd.grad(want[0], (q, k, v), dout), (17, 18, 18), strict=True):
        assert_close(grad[:end], exact[:end])
        assert grad[end:].isnan().all(), "the rows that the call leaves out keep what they held"
    assert softmax_d.shape == (6, 19 + 3 * 128)
    assert_close(softmax_d[:, 256 + 9 : 256 + 17], (out * dout).sum(-1)[9:17].T * 0.75)
    with pytest.raises(ValueError, match="rng_state is None"):
        _flash_attn_varlen_backward(dout, q, k, v, out, lse, *grads, *options, False)


def test_varlen_forward_reads_pages_with_placeholder_offsets():
    q, pages, table, lengths, cu, n = paged(19)
    got = _flash_attn_varlen_forward(q, *pages, cu, cu * 0, n, 19, *PLAIN, block_table=table, seqused_k=lengths)[0]
    cu_k = torch.tensor([0, 5, 24, 24])
    assert_close(got, fa.flash_attn_varlen_func(q, *pages, cu, cu_k, n, 19, 0.0, 0.3, block_table=table))


def test_varlen_forward_skips_left_padding():
    q, k, v, cu, n = CALLS["varlen"].inputs(19)
    got = _flash_attn_varlen_forward(q, k, v, cu, cu, n, n, *PLAIN, leftpad_k=torch.tensor([0, 3, 0]))[0]
    assert_close(got[None, 4:16], fa.flash_attn_func(q[None, 4:16], k[None, 7:16], v[None, 7:16], 0.0, 0.3))


def test_the_passes_ignore_autocast():
    inputs = dense(19)
    with torch.autocast("cpu", torch.bfloat16):
        got = CALLS["passes"].fn(*inputs)
    assert_close(got, CALLS["passes"].fn(*inputs), rtol=0, atol=0)


def test_fa3_passes_equal_autograd():
    q, k, v, cu, n = CALLS["varlen"].inputs(19, True)
    used, buffer = cu.diff() - 1, torch.zeros(q.shape)
    with torch.no_grad():
        lengths = cu, cu, None, used, used, n, n
        out, lse, *_ = fa3._flash_attn_forward(q, k, v, None, None, None, buffer, *lengths, *[None] * 9, 0.3, True)
    want = fa3.flash_attn_varlen_func(q, k, v, cu, cu, n, n, used, used, 0.3, True)
    assert out is buffer
    assert_close(out, want)
    dq = torch.zeros(q.shape)
    *grads, _ = fa3._flash_attn_backward(out, q, k, v, out, lse, cu, cu, used, used, n, n, dq, None, None, 0.3, True)
    assert grads[0] is dq
    assert_close(grads, torch.autograd.grad(want, (q, k, v), out))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("dv", lambda x: x[:, 1:]),
        ("dk", torch.Tensor.half),
        ("softmax_lse", lambda x: x.mT),
        ("softmax_lse", torch.Tensor.bfloat16),
        ("dout", lambda x: x[:1]),
        ("out", lambda x: None),
    ],
)
def test_bad_input_is_named_before_anything_is_written(name, spoil):
    q, k, v = dense(19)
    out, lse, _, _ = _flash_attn_forward(q, k, v, *PLAIN, False)
    tensors = {"dout": out, "q": q, "k": k, "v": v, "out": out, "softmax_lse": lse}
    tensors |= zip(("dq", "dk", "dv"), nans(q, k, v), strict=True)
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        _flash_attn_backward(*(tensors | {name: spoil(tensors[name])}).values(), *PLAIN, False)
    assert tensors["dq"].isnan().all()
