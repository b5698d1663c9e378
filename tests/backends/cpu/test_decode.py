"""The precision of CPU decode."""

import random

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends import cpu
from tests.support.attention import Case, oracle, run


def assert_near_rounding(q, k, v, storage="", granularity="token"):
    """Each head errs at most twice as much as the rounding of its output, against what the cache stands for."""
    scales, exact = {}, [k, v]
    if storage:
        (k, k_scale), (v, v_scale) = (fa.quantize_kv(x, storage, granularity) for x in (k, v))
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        exact = fa.dequantize_kv(k, k_scale, torch.float64), fa.dequantize_kv(v, v_scale, torch.float64)
    want, _ = oracle.attention(q[0], exact[0][0], exact[1][0], torch.tensor(True))
    rounding = max(torch.finfo(q.dtype).eps * 0.25, 2e-6)
    # Each channel counts by its own size, or one large channel of the values would hide the others.
    size = exact[1][0].double().abs().amax((0, 1)).clamp(min=1e-30)
    for name in cpu.instruction_sets():
        with cpu.use_instruction_set(name):
            got = fa.flash_attn_with_kvcache(q, k, v, **scales, backend="cpu")[0]
        assert (((got - want) / size).norm(dim=-1) / (want / size).norm(dim=-1)).max() <= 2 * rounding, name


def test_a_channel_that_is_large_in_both_query_and_keys():
    q, k, v = torch.randn(1, 1, 4, 128), torch.randn(1, 512, 1, 128), torch.randn(1, 512, 1, 128)
    k[..., 5] = 400
    q[..., 5] += 100
    assert_near_rounding(q.bfloat16(), k, v, "int8", "channel")


@pytest.mark.parametrize("granularity", ["tensor", "head", "channel", "token"])
@pytest.mark.parametrize("storage", ["int8", "int4", "fp8"])
def test_outlier_channels(storage, granularity):
    rng = random.Random(storage + granularity)
    for dtype in [torch.bfloat16, torch.float16] * 3:
        head_dim = rng.choice([40, 64, 128])
        q = torch.randn(1, 1, 2 * rng.choice([1, 4, 7]), head_dim)
        k, v = torch.randn(2, 1, rng.randint(100, 900), 2, head_dim)
        # The scores stay small enough for fp32, whether the outliers meet or not.
        q_size, k_size = rng.choice([(10, 100), (100, 10), (1000, 0), (0, 1000), (3, 400)])
        q[..., 5] += q_size
        k[..., 5] = k_size
        v[..., rng.randrange(head_dim)] *= rng.choice([1, 300])
        assert_near_rounding(q.to(dtype), k, v, storage, granularity)


@pytest.mark.parametrize("sinks", [1, 4])
@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_small_weights_survive_beside_sinks_without_value(storage, sinks):
    q, k, v = torch.ones(1, 1, 4, 64), torch.randn(1, 200, 1, 64), torch.randn(1, 200, 1, 64)
    k[:, :sinks], v[:, :sinks] = 1.5, 0
    assert_near_rounding(q.bfloat16(), k, v, storage, "channel")


@pytest.mark.parametrize("height", [1.2, 1.3, 1.4])
def test_equal_weights_beside_a_sink_are_not_all_rounded_one_way(height):
    q, k, v = torch.ones(1, 1, 4, 64), torch.zeros(1, 256, 1, 64), torch.randn(1, 256, 1, 64) / 100 + 1
    k[:, 0], v[:, 0] = height, 0.1
    assert_near_rounding(q.bfloat16(), k, v, "int8", "channel")


@pytest.mark.parametrize(("dtype", "storage"), [(torch.float32, ""), (torch.float16, "int8")], ids=str)
def test_a_long_sequence_with_a_sink_keeps_its_precision(dtype, storage):
    q, k, v = torch.ones(1, 1, 2, 32), torch.randn(1, 200_000, 1, 32) / 4, torch.rand(1, 200_000, 1, 32)
    k[:, 0] = 2.5
    assert_near_rounding(q.to(dtype), k, v, storage)


@pytest.mark.parametrize("group", [2, 5, 11, 47])
def test_any_group_and_any_length_of_the_last_tile(group, instruction_set):
    lengths = tuple((1, keys) for keys in (1, 7, 9, 17, 255, 257, 800))
    run(
        Case("cache", lengths, heads=(2 * group, 2), head_dim=48, page_size=16),
        "cpu",
        torch.bfloat16,
        may_decline=False,
    )
