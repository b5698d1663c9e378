"""flash-attn's optional extensions, against PyTorch's functions and autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from flash_attn_compat import fa3
from flash_attn_compat._integrations.alias.modules.extensions import (
    dropout_layer_norm,
    fused_dense_lib,
    rotary_emb,
    xentropy_cuda_lib,
)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("conj", [False, True])
def test_rotary_in_place(conj):
    x, angles = torch.randn(2, 5, 3, 8, requires_grad=True), torch.randn(5, 1, 4)
    x1, x2 = x.chunk(2, -1)
    want = torch.complex(x1, x2) * torch.polar(torch.ones(()), -angles if conj else angles)
    rotary_emb.apply_rotary(x1, x2, angles.cos(), angles.sin(), x1, x2, conj)
    assert_close(x, torch.cat([want.real, want.imag], -1))
    assert x._version == 0


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy(smoothing, inplace):
    (logits, dloss), labels = leaves((4, 9), (4,)), torch.tensor([0, 8, 3, 3])
    want = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    (want_grad,) = torch.autograd.grad(want, logits, dloss)
    losses, lse = xentropy_cuda_lib.forward(logits, labels, smoothing)
    grad = xentropy_cuda_lib.backward(dloss, logits, lse, labels, smoothing, inplace)
    assert_close((losses, grad), (want, want_grad))
    assert (grad.data_ptr() == logits.data_ptr()) == inplace


def test_cross_entropy_over_part_of_a_vocabulary():
    (logits,), labels = leaves((3, 8)), torch.tensor([1, 5, 7])
    (want,) = torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.1), logits)
    part, lse = logits[:, 4:], logits.logsumexp(1)
    assert_close(xentropy_cuda_lib.backward(torch.ones(3), part, lse, labels - 4, 0.1, False, 8), want[:, 4:])
    assert xentropy_cuda_lib.forward(part, labels - 4, 0.0, 8)[0][0] == 0
    with pytest.raises(ValueError, match=r"labels \(2,\)"):
        xentropy_cuda_lib.forward(logits, labels[:2], 0.0)


@pytest.mark.parametrize("is_gelu", [False, True])
def test_an_mlp(is_gelu):
    x, w1, b1, w2, dout = leaves((5, 4), (8, 4), (8,), (3, 8), (5, 3))
    want = F.gelu(F.linear(x, w1, b1), approximate="tanh") if is_gelu else F.linear(x, w1, b1).relu()
    want_dw1, want_db1 = torch.autograd.grad(want @ w2.T, (w1, b1), dout)
    hidden, saved = fused_dense_lib.linear_act_forward(x, w1, b1, is_gelu, True, 0)
    grad, db1 = fused_dense_lib.bias_act_linear_dgrad_bgrad(w2, dout, saved, is_gelu, 0)
    assert_close((hidden, db1, *fused_dense_lib.linear_bias_wgrad(x, grad, True)), (want, want_db1, want_dw1, want_db1))


def norm(x, gamma, beta, is_rms_norm):
    return (F.rms_norm if is_rms_norm else F.layer_norm)(x, gamma.shape, gamma, eps=1e-3) + beta


@pytest.mark.parametrize("is_rms_norm", [False, True])
@pytest.mark.parametrize("subsets", [False, True])
def test_norm(is_rms_norm, subsets):
    in_x0, in_z = torch.tensor([[1, 0, 1, 1, 0], [0, 1, 1, 0, 0]]).bool() if subsets else torch.ones(2, 5).bool()
    x0_rows, z_rows = int(in_x0.sum()), int(in_z.sum())
    inputs = x0, residual, gamma, beta, colscale = leaves((x0_rows, 16), (5, 16), (16,), (16,), (16,))
    dz, dx, rowscale = leaves((z_rows, 16), (5, 16), (5,))
    if subsets:
        scales = None, colscale, *((kept.cumsum(0) * kept).int() for kept in (in_x0, in_z))
    else:
        scales = rowscale, colscale, None, None
    z, x, mask, *moments = dropout_layer_norm.dropout_add_ln_fwd(
        x0, residual, gamma, beta, *scales, 0.25, 1e-3, 3.0, z_rows, None, False, is_rms_norm
    )
    grads = dropout_layer_norm.dropout_add_ln_bwd(
        dz, dx, x, x0, mask, *moments, gamma, *scales, 0.25, 3.0, x0_rows, True, is_rms_norm
    )
    assert 0.5 < mask.double().mean() < 1
    added = x0 * mask / 0.75 * colscale * (3.0 if subsets else rowscale[:, None])
    want_x = residual.index_put((in_x0,), added, accumulate=True)
    want_z = norm(want_x, gamma, beta, is_rms_norm)[in_z]
    assert_close(
        (z, x, *grads[:4], grads[6]), (want_z, want_x, *torch.autograd.grad((want_z, want_x), inputs, (dz, dx)))
    )


@pytest.mark.parametrize("is_rms_norm", [False, True])
def test_parallel_norm(is_rms_norm):
    inputs, douts = leaves(*[(5, 16)] * 3, *[(16,)] * 4), leaves(*[(5, 16)] * 3)
    x0, x1, residual, gamma0, beta0, gamma1, beta1 = inputs
    z0, z1, x, mask0, mask1, *moments = dropout_layer_norm.dropout_add_ln_parallel_residual_fwd(
        *inputs, 0.25, 1e-3, None, False, is_rms_norm
    )
    grads = dropout_layer_norm.dropout_add_ln_parallel_residual_bwd(
        *douts, x, mask0, mask1, *moments, gamma0, gamma1, 0.25, True, True, is_rms_norm
    )
    want_x = (x0 * mask0 + x1 * mask1) / 0.75 + residual
    want = norm(want_x, gamma0, beta0, is_rms_norm), norm(want_x, gamma1, beta1, is_rms_norm), want_x
    assert_close((z0, z1, x, *grads[:7]), (*want, *torch.autograd.grad(want, inputs, douts)))


@pytest.mark.parametrize("in_fp32", [False, True])
def test_the_sum_is_returned_only_if_it_is_not_the_input(in_fp32):
    x0, gamma = torch.randn(3, 8).bfloat16(), torch.ones(8)
    z, x, mask, *_ = dropout_layer_norm.dropout_add_ln_fwd(x0, None, gamma, *[None] * 5, 0, 1e-5, 1.0, 0, None, in_fp32)
    assert_close((z, x, mask), (F.layer_norm(x0, (8,)), x0.float() if in_fp32 else None, None))


def test_fa3_takes_the_arguments_of_its_extension_and_of_later_releases():
    qkv, dout = torch.randn(3, 1, 9, 2, 8, requires_grad=True), torch.randn(1, 9, 2, 8)
    want = fa3.flash_attn_func(*qkv, window_size=(2, 1))
    (want_grad,), qkv = torch.autograd.grad(want, qkv, dout), qkv.detach()
    window, buffer, grad = (
        {"window_size_left": 2, "window_size_right": 1},
        torch.empty_like(dout),
        torch.empty_like(qkv),
    )

    out, lse, *_ = fa3._flash_attn_forward(*qkv, out_=buffer, **window)
    softmax_d = fa3._flash_attn_backward(dout, *qkv, out, lse, *[None] * 6, *grad, is_causal=False, **window)
    assert_close((buffer, grad, softmax_d[..., :9]), (want, want_grad, (want * dout).sum(-1).mT))

    out, lse, *_ = fa3.flash_attn_3_cuda.fwd(*qkv, *[None] * 21, False, 2, 1, 0, 0.0, True, None, 1, None, 0)
    grads = fa3.flash_attn_3_gpu.bwd(dout, *qkv, out, lse, *[None] * 10, False, 2, 1, 0.0, False, 0)
    assert_close((out, torch.stack(grads[:3])), (want, want_grad))
    with pytest.raises(TypeError, match="window_size_left"):
        fa3._flash_attn_forward(*qkv, window_size=(2, 1), window_size_left=3)
