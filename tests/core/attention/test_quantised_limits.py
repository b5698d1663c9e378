"""Values that a quantised cache cannot hold are refused, or show in the output."""

import pytest
import torch

import flash_attn_compat as fa

SHARED = ["tensor", "head", "channel"]
BACKENDS = ["cpu", "vanilla"]


def append(caches, k, v, q=None, **options):
    (k_cache, k_scale), (v_cache, v_scale) = caches
    return fa.flash_attn_with_kvcache(
        k if q is None else q, k_cache, v_cache, k, v, cache_seqlens=0, k_scale=k_scale, v_scale=v_scale, **options
    )


@pytest.mark.parametrize("granularity", SHARED)
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_an_empty_cache_gets_no_shared_scale(granularity, kind, tokens):
    with pytest.raises(ValueError, match=r'x is empty or all zeros.*granularity="token"'):
        fa.quantize_kv(torch.zeros(1, tokens, 2, 8), kind, granularity)


@pytest.mark.parametrize("granularity", ["head", "channel"])
def test_a_head_that_is_still_zero_takes_the_largest_scale(granularity):
    x = torch.randn(1, 5, 2, 8) / 1000
    x[:, :, 1] = 0
    scale = fa.quantize_kv(x, "int8", granularity)[1]
    assert (scale[:, :, 1] == scale[:, :, 0].max()).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("side", [0, 1])
def test_a_token_that_is_not_finite_reaches_the_queries_that_see_it(backend, dtype, kind, value, tokens, side):
    q, *new = torch.randn(3, 1, tokens, 1, 64).to(dtype)
    new[side][0, -2, 0, 5] = value
    caches = [fa.quantize_kv(torch.zeros(1, 80, 1, 64), kind) for _ in "kv"]
    finite = append(caches, *new, q, causal=True, backend=backend)[0, :, 0].isfinite().all(-1)
    assert finite.tolist() == [True] * (tokens - 2) + [False] * 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("granularity", SHARED)
def test_a_shared_scale_cannot_mark_nan(backend, granularity):
    x = torch.randn(1, 4, 2, 8)
    caches = [fa.quantize_kv(x, "int8", granularity) for _ in "kv"]
    before, bad = caches[0][0].clone(), x.index_fill(1, torch.tensor([2]), torch.nan)
    with pytest.raises(ValueError, match=r'^v holds nan.*"token"'):
        append(caches, -x, bad, backend=backend)
    assert torch.equal(caches[0][0], before)
    for options in {"granularity": granularity}, {"scale": caches[0][1]}:
        with pytest.raises(ValueError, match="x holds NaN"):
            fa.quantize_kv(bad, "int4", **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fp16_scales_hold_tiny_tokens_and_refuse_huge_ones(backend):
    caches = [(torch.zeros(1, 4, 1, 64, dtype=torch.int8), torch.ones(1, 4, 1, 1).half()) for _ in "kv"]
    x = torch.randn(1, 4, 1, 64)
    append(caches, x * 1e-6, x * 1e-6, backend=backend)
    assert (fa.dequantize_kv(*caches[1]) - x * 1e-6).abs().max() <= 2**-25
    with pytest.raises(ValueError, match=r"^k holds .*float32 scales"):
        append(caches, x * 1e7, x, backend=backend)


def test_verify_mode_reports_an_append_that_saturates():
    x = torch.randn(2, 4, 2, 8)
    caches, large = [fa.quantize_kv(x, "int8", "head") for _ in "kv"], x.clone()
    large[1, 2, 1] *= 100
    with fa.verify():
        append(caches, x, x)
        with pytest.raises(fa.VerificationError, match=r"sequence 1, head 1, row 2: the new v .* would saturate"):
            append(caches, x, large)


@pytest.mark.parametrize("backend", ["cpu", "torch", "vanilla"])
def test_an_infinite_sink_takes_all_the_weight(backend):
    q = torch.randn(1, 4, 1, 8)
    assert not fa.flash_attn_func(q, q, q, s_aux=torch.tensor([torch.inf]), backend=backend).any()
