"""The 16-bit products of prefill stay within the output's rounding, and fp32 stays exact unless the caller says so."""

import math

import pytest
import torch

import flash_attn_compat as fa
from tests.support.attention.rounding import NARROW, exact_attention, times_the_rounding


def random_heads(tokens=300, head_dim=72):
    return torch.randn(3, 1, tokens, 1, head_dim).unbind()


@pytest.fixture
def matmul_precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_outlier_channels_in_queries_and_keys(dtype, instruction_set):
    """Their signs vary, so that the softmax cannot cancel what they make of the other side's rounding."""
    for outlier in 1, 3, 10, 20, 30, 40, 60, 100:
        q, k, v = random_heads()
        q, k = q / 10, k / 10
        q[..., 0], k[..., 1] = outlier * q[..., 0].sign(), outlier * k[..., 1].sign()
        assert times_the_rounding(*(x.to(dtype) for x in (q, k, v)), causal=True) < 2, outlier


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_outlier_channels_in_values_leave_the_others_their_digits(dtype, instruction_set):
    for outlier in 1, 3, 10, 30, 1000:
        q, k, v = random_heads()
        v[..., :4] *= outlier
        assert times_the_rounding(*(x.to(dtype) for x in (q, k, v)), channels=slice(4, None)) < 2, outlier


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


@pytest.mark.parametrize(("setting", "dtype"), [("high", torch.float16), ("medium", torch.bfloat16)])
def test_fp32_is_exact_unless_the_matmul_precision_is_lowered(setting, dtype, matmul_precision, instruction_set):
    q, k, v = random_heads()
    want = exact_attention(q, k, v)
    exact_error = (fa.flash_attn_func(q, k, v, backend="cpu") - want).norm()
    assert exact_error < 1e-6 * want.norm()
    matmul_precision(setting)
    error = (fa.flash_attn_func(q, k, v, backend="cpu") - want).norm()
    assert error < 2 * (want.to(dtype) - want).norm()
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
