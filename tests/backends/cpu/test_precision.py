"""The 16-bit products stay within the output's rounding, and fp32 stays exact unless the caller says so."""

import math

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._core.precision import matmul_precision
from flash_attn_compat.flash_attn_interface import _flash_attn_backward
from tests.support.attention.rounding import NARROW, exact_attention, times_the_rounding


def random_heads(tokens=300, head_dim=72):
    return torch.randn(3, 1, tokens, 1, head_dim).unbind()


def with_sinks(count, height):
    q, k, v = random_heads()
    q /= 10
    q[..., 0], k[..., 0], k[:, :count] = 4, 0, 0
    k[:, :count, :, 0] = height
    v[:, count:] += 2
    return q, k, v


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_outlier_channels_in_queries_and_keys(dtype, instruction_set):
    """Their signs vary, so that the softmax cannot cancel what they make of the other side's rounding."""
    for outlier in 1, 3, 10, 20, 30, 40, 60, 100:
        q, k, v = random_heads()
        q, k = q / 10, k / 10
        q[..., 0], k[..., 1] = outlier * q[..., 0].sign(), outlier * k[..., 1].sign()
        assert times_the_rounding(*(x.to(dtype) for x in (q, k, v)), causal=True) < 2, outlier


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("channels", [slice(0, 1), slice(0, 4), slice(4, None)], ids=["one", "four", "most"])
def test_small_channels_of_the_values_keep_their_digits(channels, dtype, instruction_set):
    for factor in 0, 1 / 3, 1 / 10, 1 / 30, 1 / 1000:
        q, k, v = random_heads()
        v[..., channels] *= factor
        assert times_the_rounding(*(x.to(dtype) for x in (q, k, v)), factor == 1 / 10, by_channel=True) < 2, factor


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("sinks", [1, 4, 16, 60])
def test_the_weight_beside_sinks_is_kept(sinks, dtype, instruction_set):
    for height in 12, 18, 23:
        q, k, v = with_sinks(sinks, height)
        v[:, :sinks] = v[:, :sinks].abs() / 4  # a channel whose terms cancel has no digits to keep
        assert times_the_rounding(*(x.to(dtype) for x in (q, k, v)), by_channel=True) < 2, height


def beside_fp32_products(q, k, v, dout):
    """The worst channel's error, over that of fp32 products. Those carry the rounding of the saved output too."""
    q, k, v, dout = (x.bfloat16() for x in (q, k, v, dout))
    out, lse, _ = fa.flash_attn_func(q, k, v, return_attn_probs=True, backend="cpu")
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    exact = torch.stack(torch.autograd.grad(exact_attention(*leaves), leaves, dout.double()))

    def errors(dtype):
        found, inputs = torch.empty_like(exact, dtype=dtype), (x.to(dtype) for x in (dout, q, k, v, out))
        _flash_attn_backward(*inputs, lse, *found, 0.0, q.shape[-1] ** -0.5, False, -1, -1, 0.0, None, False)
        return (found.bfloat16() - exact).norm(dim=2)

    return float((errors(torch.bfloat16) / errors(torch.float32)).max())


@pytest.mark.parametrize("name", ["q", "k", "v", "dout", "v against dout"])
def test_small_and_outlier_channels_leave_each_gradient_its_digits(name, instruction_set):
    for factor in 1 / 3000, 1 / 30, 30, 3000:
        inputs = dict(zip(["q", "k", "v", "dout"], (*random_heads(), random_heads()[0]), strict=True))
        inputs[name.split()[0]][..., 3] *= min(factor, 3) if name in "qk" else factor
        inputs["dout"][..., 3] /= factor if "against" in name else 1
        assert beside_fp32_products(**inputs) < (3 if instruction_set.endswith("bf16") else 2), factor


@pytest.mark.parametrize("sinks", [4, 60])
def test_sinks_leave_each_gradient_its_digits(sinks, instruction_set):
    if instruction_set.endswith("bf16"):
        pytest.skip("these round each weight to bf16, as flash-attn does")
    assert beside_fp32_products(*with_sinks(sinks, 23), random_heads()[0]) < 2


@pytest.mark.parametrize("size", [1e-30, 1e-8, 1e14, 1e30])
def test_values_of_any_size(size, instruction_set):
    q, k, v = random_heads()
    v[:, ::7] = 0
    assert times_the_rounding(q.bfloat16(), k.bfloat16(), (v * size).bfloat16()) < 2


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_sink_with_small_values_does_not_hide_the_other_keys(dtype, instruction_set):
    q, k, v = random_heads()
    q[..., 0], k[..., 0], v = 8, 0, v + 1
    k[:, 0, :, 0], v[:, 0] = 11, v[:, 0] / 100
    assert times_the_rounding(*(x.to(dtype) for x in (q, k, v))) < 2


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_attention_to_one_key_returns_its_value(dtype, instruction_set):
    q, k, v = (x.to(dtype) for x in random_heads())
    assert torch.equal(fa.flash_attn_func(q, k, v, window_size=(0, 0), backend="cpu"), v)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_what_is_not_finite_takes_the_same_course_as_in_fp32(name, value, dtype, instruction_set):
    inputs = {name: x.to(dtype) for name, x in zip("qkv", random_heads(), strict=True)}
    inputs[name][0, 170, 0, 5] = value
    want = fa.flash_attn_func(**{name: x.float() for name, x in inputs.items()}, backend="cpu")
    assert not want.isfinite().all()
    out = fa.flash_attn_func(**inputs, backend="cpu")
    torch.testing.assert_close(out.float(), want, rtol=0, atol=2**-7, equal_nan=True)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_later_values_change_no_bit_of_a_causal_output(dtype, instruction_set):
    q, k, v = (x.to(dtype) for x in random_heads())
    want = fa.flash_attn_func(q, k, v, causal=True, backend="cpu")
    v[:, 150:, :, 0] = 1e4
    assert torch.equal(fa.flash_attn_func(q, k, v, causal=True, backend="cpu")[:, :150], want[:, :150])


def test_rows_that_fall_back_to_fp32_change_no_bit_of_the_others(instruction_set):
    q, k, v = (x.bfloat16() for x in random_heads())
    want = fa.flash_attn_func(q, k, v, window_size=(100, 30), backend="cpu")
    q[:, ::3] *= 1000
    out = fa.flash_attn_func(q, k, v, window_size=(100, 30), backend="cpu")
    assert torch.equal(out[:, 1::3], want[:, 1::3]) and torch.equal(out[:, 2::3], want[:, 2::3])


def test_fp32_is_exact_unless_the_matmul_precision_is_medium(instruction_set):
    q, k, v = random_heads()
    want, exact = exact_attention(q, k, v), fa.flash_attn_func(q, k, v, backend="cpu")
    exact_error = (exact - want).norm()
    assert exact_error < 1e-6 * want.norm()
    with matmul_precision("high"):
        assert torch.equal(fa.flash_attn_func(q, k, v, backend="cpu"), exact)
    with matmul_precision("medium"):
        error = (fa.flash_attn_func(q, k, v, backend="cpu") - want).norm()
    assert error < 2 * (want.bfloat16() - want).norm()
    if instruction_set not in ("baseline", "avx512", "neon_dot", "neon_bf16"):  # these have no fast int16 product
        assert error > 10 * exact_error


@pytest.mark.parametrize("sink", [12, 20])
@pytest.mark.parametrize(("backend", "queries"), [("cpu", 260), ("vanilla", 8)])
def test_fp32_over_very_many_keys_with_a_sink(sink, backend, queries):
    q, k, v = torch.randn(1, queries, 1, 16), *torch.randn(2, 1, 200_000, 1, 16)
    q[..., 0], k[..., 0], v = 4, 0, v + 1
    k[:, 0, :, 0] = sink
    out = fa.flash_attn_func(q, k, v, backend=backend)
    torch.testing.assert_close(out[:, :8].double(), exact_attention(q[:, :8], k, v), rtol=0, atol=8e-6)
