"""Inputs on which a backend could lose precision, or hide a NaN, without a word."""

import pytest
import torch
from torch.testing import assert_close

import flash_attn_compat as fa
from flash_attn_compat import fa3
from tests.support.attention import oracle

BACKENDS = ["cpu", "torch", "vanilla"]


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_descales_are_multiplied_in_fp32(dtype, backend):
    q, k, v = torch.randn(3, 1, 20, 1, 16).to(torch.float8_e4m3fn)
    descale = torch.full((1, 1), 1.3 * 2**-13, dtype=dtype)
    got = fa3.flash_attn_func(q, k, v, 2**24, q_descale=descale, k_descale=descale, backend=backend)
    assert_close(got, fa3.flash_attn_func(q, k, v, 2**24 * float(descale) ** 2, backend=backend))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_a_nan_reaches_all_that_it_reaches_in_the_oracle(name, dtype, backend):
    tensors = dict(zip(["q", "k", "v", "dout"], torch.randn(4, 40, 2, 16).to(dtype), strict=True))
    tensors[name][7, 1, 3] = torch.nan
    *inputs, dout = tensors.values()
    inputs = [x.requires_grad_() for x in inputs]
    ours = fa.flash_attn_func(*(x[None] for x in inputs), backend=backend)[0]
    exact = oracle.attention(*inputs, oracle.visible(40, 40))[0].to(dtype)
    got, want = ((out, *torch.autograd.grad(out, inputs, dout)) for out in (ours, exact))
    for x, expected in zip(got, want, strict=True):
        assert x[expected.isnan()].isnan().all() and x[:, 0].isfinite().all()


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
def test_a_nan_reaches_the_gradient_of_its_heads_sink(backend):
    q, k, v = torch.randn(3, 1, 9, 2, 8)
    q[0, 4, 1, 3], sinks = torch.nan, torch.zeros(2, requires_grad=True)
    fa.flash_attn_func(q, k, v, s_aux=sinks, backend=backend).sum().backward()
    assert sinks.grad.isnan().tolist() == [False, True]


@pytest.mark.parametrize("lse", [1e4, -1e6, 1e8])
def test_equal_parts_combine_to_their_mean_however_large_the_lse(lse):
    parts = torch.randn(3, 1, 5, 2, 8)
    assert_close(fa3.flash_attn_combine(parts, torch.full(parts.shape[:-1], lse))[0], parts.mean(0))


@pytest.mark.parametrize("backend", ["cpu", "torch", "vanilla"])
@pytest.mark.parametrize("equal_keys", [False, True])
def test_the_weights_add_up_to_one_however_large_the_scores(equal_keys, backend):
    q, k, v = (x.bfloat16() for x in torch.randn(3, 1, 48, 1, 128) * torch.tensor([1e4, 1e4, 1]).view(3, 1, 1, 1, 1))
    k = k[:, :1].expand_as(k) if equal_keys else k
    (dv,) = torch.autograd.grad(fa.flash_attn_func(q, k, v.requires_grad_(), backend=backend).sum(), v)
    assert_close(dv.float().sum(1), torch.full((1, 1, 128), 48.0))


@pytest.mark.parametrize("backend", ["cpu", "torch", "vanilla"])
def test_a_row_of_the_lowest_bias_has_the_gradient_of_an_average(backend):
    (q, k, v), bias = torch.randn(3, 1, 8, 1, 4), torch.full((8, 8), torch.finfo(torch.float32).min)
    (dv,) = torch.autograd.grad(fa.flash_attn_func(q, k, v.requires_grad_(), attn_bias=bias, backend=backend).sum(), v)
    assert_close(dv, torch.ones_like(v))
