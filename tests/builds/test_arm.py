"""What only the Arm builds could get wrong, under qemu. Their conformance tests are in test_drivers.py."""

import math

import pytest
import torch

import flash_attn_compat as fa
from tests.backends.cpu import test_backward, test_decode, test_kernel, test_precision

from .conftest import start_on_arm


def on(instruction_set):
    return pytest.mark.parametrize("driver", [f"aarch64-{instruction_set}"], indirect=True)


@pytest.mark.parametrize(
    ("processor", "names"),
    [
        ("cortex-a57", ["baseline"]),
        ("cortex-a72", ["baseline"]),
        ("a64fx", ["baseline"]),  # Armv8.2, but without the dot product
        ("neoverse-n1", ["neon_dot", "baseline"]),
        ("max,midr=0x410fd4f0", ["neon_bf16", "neon_dot", "baseline"]),  # identifies itself as a Neoverse V2
        ("max,midr=0x610f0000", ["neon_dot", "neon_bf16", "baseline"]),  # and this as Apple's
    ],
)
def test_a_processor_is_offered_what_it_has_with_the_fastest_first(processor, names):
    driver = start_on_arm(processor)
    driver.close()
    assert driver.names == names


@on("baseline")
@pytest.mark.parametrize("queries", [1, 40])
def test_fp16_keeps_its_denormals_while_those_of_fp32_count_as_zero(driver, queries):
    denormals = (torch.arange(-1024, 1024) * 2.0**-24).view(-1, 1, 1, 64)
    q = torch.zeros(len(denormals), queries, 1, 64)
    out = fa.flash_attn_func(q.half(), q[:, :1].half(), denormals.half(), backend="cpu")
    assert torch.equal(out.float(), denormals.expand_as(out))
    assert not fa.flash_attn_func(q, q[:, :1], denormals * 2.0**-113, backend="cpu").any()


@on("baseline")
@pytest.mark.parametrize("queries", [1, 40])
def test_denormal_fp16_queries_and_keys_reach_the_scores(driver, queries):
    q, k = torch.full((1, queries, 1, 8), 2.0**-20).half(), torch.full((1, 1, 1, 8), 3 * 2.0**-24).half()
    _, lse, _ = fa.flash_attn_func(q, k, k, softmax_scale=2.0**41, return_attn_probs=True, backend="cpu")
    torch.testing.assert_close(lse, torch.full_like(lse, 3))


@on("baseline")
def test_conversions_are_exact(driver):
    for dtype in torch.float16, torch.bfloat16, torch.float8_e4m3fn:
        test_kernel.test_every_finite_value_is_read_exactly(dtype, 1, "baseline")
    for dtype in torch.float16, torch.bfloat16:
        test_kernel.test_the_output_rounds_to_nearest_even(dtype, "baseline")


@on("baseline")
@pytest.mark.parametrize("queries", [3, 40, 150])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_key_that_is_not_finite_spoils_only_the_rows_that_see_it(driver, value, queries):
    """Unlike that of x86, NEON's maximum passes on a NaN from either side."""
    q, (k, v) = torch.rand(1, queries, 1, 8), torch.rand(2, 1, queries, 1, 8)
    want = fa.flash_attn_func(q, k, v, causal=True, backend="cpu")
    k[:, -2] = value
    out = fa.flash_attn_func(q, k, v, causal=True, backend="cpu")
    assert torch.equal(out[:, :-2], want[:, :-2]) and out[:, -2:].isnan().all()


@on("neon_dot")
@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_the_byte_products_keep_the_precision_of_int16(driver, storage):
    test_decode.test_outlier_channels(storage, "channel")
    test_decode.test_small_weights_survive_beside_sinks_without_value(storage, 4)
    for head_dim in 40, 136:
        test_kernel.test_decode_with_rows_that_end_within_a_vector(storage, head_dim, "neon_dot")
    for name in "q", "k_scale", "v_scale":
        test_kernel.test_nan_survives_the_integer_products(storage, name, "neon_dot")


@on("neon_dot")
def test_a_query_just_below_a_power_of_two_fits_two_signed_bytes(driver):
    q, (k, v) = torch.randn(1, 1, 16, 32).clamp(-1, 1), torch.randn(2, 1, 50, 1, 32)
    q[..., 0] = 2 - torch.arange(1, 17) / 1024
    test_decode.assert_near_rounding(q.half(), k, v, "int8")


@on("neon_bf16")
def test_the_bf16_products_keep_the_precision_of_the_output(driver):
    test_kernel.test_bf16_prefill_errs_little_more_than_its_output_must(30, 4, 4, "neon_bf16")
    test_precision.test_values_of_any_size(1e-30, "neon_bf16")
    test_precision.test_a_sink_with_small_values_does_not_hide_the_other_keys(torch.bfloat16, "neon_bf16")
    test_precision.test_attention_to_one_key_returns_its_value(torch.bfloat16, "neon_bf16")
    test_backward.test_bf16_gradients_err_little_more_than_they_must("peaked", "neon_bf16")


@on("neon_bf16")
@pytest.mark.parametrize(("name", "value"), [("q", math.nan), ("k", -math.inf), ("v", math.inf)])
def test_the_bf16_products_treat_what_is_not_finite_as_fp32_does(driver, name, value):
    test_precision.test_what_is_not_finite_takes_the_same_course_as_in_fp32(name, value, torch.bfloat16, "neon_bf16")


@on("neon_bf16")
@pytest.mark.parametrize("head_dim", [32, 38])
def test_a_row_gets_the_same_bits_from_bfmmla_as_from_bfdot(driver, head_dim):
    """Whole groups of six rows go to the one, and the rest to the other. The LSE shows the last bits of fp32."""
    q, (k, v) = torch.randn(1, 47, 1, head_dim).bfloat16(), torch.randn(2, 1, 150, 1, head_dim).bfloat16()
    out, lse, _ = fa.flash_attn_func(q, k, v, return_attn_probs=True, backend="cpu")
    reversed_out, reversed_lse, _ = fa.flash_attn_func(q.flip(1), k, v, return_attn_probs=True, backend="cpu")
    assert torch.equal(out, reversed_out.flip(1)) and torch.equal(lse, reversed_lse.flip(2))
