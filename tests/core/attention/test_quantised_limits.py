"""Values that a quantised cache cannot hold are refused, or show in the output."""

from functools import partial

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._core.append import checks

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
@pytest.mark.parametrize(("kind", "value"), [("int8", torch.nan), ("int4", torch.inf), ("fp8", torch.inf)])
def test_a_shared_scale_cannot_mark_what_is_not_finite(backend, granularity, kind, value):
    x = torch.randn(1, 4, 2, 8)
    caches = [fa.quantize_kv(x, kind, granularity) for _ in "kv"]
    before, bad = caches[0][0].clone(), x.index_fill(1, torch.tensor([2]), -value)
    with pytest.raises(ValueError, match=f'^v holds {value}.*"token"'):
        append(caches, -x, bad, backend=backend)
    assert torch.equal(caches[0][0].float(), before.float())
    for options in {"granularity": granularity}, {"scale": caches[0][1]}:
        with pytest.raises(ValueError, match="x holds NaN"):
            fa.quantize_kv(bad, kind, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fp8_keeps_nan_with_a_shared_scale_and_never_saturates_infinity(backend, monkeypatch):
    monkeypatch.setattr(checks, "_limits", lambda request: ())  # as on a device, or inside vLLM
    x = torch.ones(1, 4, 1, 8)
    caches = [fa.quantize_kv(x.index_fill(1, torch.tensor([3]), torch.nan), "fp8", "head") for _ in "kv"]
    x[0, 1:, 0, 0] = torch.tensor([3e38, torch.inf, -torch.inf])
    append(caches, torch.ones_like(x), x, backend=backend)
    expected = torch.tensor([1, 1, torch.nan, torch.nan])
    torch.testing.assert_close(fa.dequantize_kv(*caches[1])[0, :, 0, 0], expected, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("heads", [1, 2])
def test_one_slot_cannot_tell_token_scales_from_shared_ones(backend, heads):
    x = torch.rand(1, 1, heads, 8) / 100
    with pytest.raises(ValueError, match=r"^k_scale .* only one slot"):
        append([fa.quantize_kv(x * 0) for _ in "kv"], x, x, backend=backend)
    shared = [(stored * 0, scale.view(-1, 1)) for stored, scale in (fa.quantize_kv(x, "int8", "head") for _ in "kv")]
    for caches in shared, [fa.quantize_kv(torch.zeros(1, 2, heads, 8)) for _ in "kv"]:
        torch.testing.assert_close(append(caches, x, x, backend=backend), x, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("tokens", [3, 70])
def test_a_hidden_token_that_overflows_when_it_is_dequantised_changes_nothing(backend, dtype, kind, tokens):
    q, x = torch.randn(2, 1, tokens, 1, 64)
    stored, scale = fa.quantize_kv(x, kind)
    scale = scale.to(dtype)
    huge = scale.index_fill(1, torch.tensor([tokens - 1]), 1e38)
    attend = partial(fa.flash_attn_with_kvcache, q, stored, stored, causal=True, backend=backend)
    expected = attend(k_scale=scale, v_scale=scale)[:, :-1]
    for k_scale, v_scale in (huge, scale), (scale, huge):
        torch.testing.assert_close(attend(k_scale=k_scale, v_scale=v_scale)[:, :-1], expected)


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
