"""Appending, rotary embedding and quantised storage. The conformance suite covers reading a cache."""

import math
from itertools import accumulate

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat import quantization
from tests.support.attention import oracle

KINDS = ["int8", "int4", "fp8"]


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize("page_size", [0, 7])
def test_prefill_then_decode_equals_one_causal_call(backend, page_size):
    q, k, v = torch.randn(2, 42, 6, 32), torch.randn(2, 42, 2, 32), torch.randn(2, 42, 2, 32)
    caches = torch.full((2, 12, 7, 2, 32) if page_size else (2, 2, 42, 2, 32), math.nan)
    options = {"causal": True, "window_size": (30, 0), "backend": backend}
    table = torch.randperm(12).view(2, 6) if page_size else None
    steps = [
        fa.flash_attn_with_kvcache(
            q[:, a:b], *caches, k[:, a:b], v[:, a:b], cache_seqlens=a, block_table=table, **options
        )
        for a, b in [(0, 20), (20, 35), *((n, n + 1) for n in range(35, 42))]
    ]
    torch.testing.assert_close(torch.cat(steps, 1), fa.flash_attn_func(q, k, v, **options))


def test_pages_shared_between_sequences():
    q, k, v = torch.randn(2, 1, 4, 16), torch.randn(3, 4, 2, 16), torch.randn(3, 4, 2, 16)
    table = torch.tensor([[2, 0], [2, 1]])
    out = fa.flash_attn_with_kvcache(q, k, v, block_table=table)
    torch.testing.assert_close(out, fa.flash_attn_func(q, k[table].flatten(1, 2), v[table].flatten(1, 2)))


def turned(x, angles, interleaved):
    """Rotation as a product of complex numbers."""
    n = angles.shape[-1]
    real, imaginary = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(0, n), slice(n, 2 * n))
    product = torch.complex(x[..., real], x[..., imaginary]) * torch.polar(torch.ones(()), angles)[:, None]
    x = x.clone()
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("causal", [True, False])
def test_rotary_counts_from_slot_zero(interleaved, causal):
    q, k, v = torch.randn(2, 3, 4, 16), torch.randn(2, 3, 2, 16), torch.randn(2, 3, 2, 16)
    k_cache, v_cache, angles = torch.randn(2, 12, 2, 16), torch.randn(2, 12, 2, 16), torch.rand(12, 6) * 6
    lengths, pads = torch.tensor([9, 4]), torch.tensor([2, 0])
    out = fa.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, angles.cos(), angles.sin(), lengths,
        cache_leftpad=pads, causal=causal, rotary_interleaved=interleaved,
    )  # fmt: skip
    assert lengths.tolist() == [9, 4]
    for b, (pad, start) in enumerate(zip(pads.tolist(), lengths.tolist(), strict=True)):
        new = slice(start, start + 3)
        torch.testing.assert_close(k_cache[b, new], turned(k[b], angles[new], interleaved))
        query = turned(q[b], angles[new] if causal else angles[[start] * 3], interleaved)
        keys, values = k_cache[b, pad : new.stop], v_cache[b, pad : new.stop]
        want, _ = oracle.attention(query, keys, values, oracle.visible(3, len(keys), causal))
        torch.testing.assert_close(out[b], want.float())


def test_the_stored_formats():
    values = torch.tensor([0.0, 1, -1, 7, -8, 2.5, 3.5, 500, -500, 0.5, -3, 4, 5, 6, -7, -2]).view(1, 1, 16)
    scale = torch.tensor(0.5)
    int8, int4, fp8 = (fa.quantize_kv(values * scale, kind, scale=scale)[0].flatten() for kind in KINDS)
    assert (int8.dtype, int4.dtype, fp8.dtype) == (torch.int8, torch.int32, torch.float8_e4m3fn)
    assert int8.tolist() == [0, 1, -1, 7, -8, 2, 4, 127, -128, 0, -3, 4, 5, 6, -7, -2]
    assert int4.tolist() == [0x74287F10, 0xE9654D08 - 2**32]
    assert bytes(fp8.view(torch.uint8).tolist()).hex() == "0038b84ed042467efe30c4484a4ccec0"
    unpacked = fa.dequantize_kv(int4, torch.tensor(1.0))
    assert unpacked.tolist() == [0, 1, -1, 7, -8, 2, 4, 7, -8, 0, -3, 4, 5, 6, -7, -2]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("granularity", "shape"),
    [("tensor", (1, 1, 1, 1)), ("head", (1, 1, 3, 1)), ("channel", (1, 1, 3, 16)), ("token", (2, 9, 3, 1))],
)
def test_a_round_trip_is_within_half_a_step(kind, granularity, shape):
    x = torch.randn(2, 9, 3, 16)
    x[0, 0], x[1, 8] = 0, math.nan if kind == "fp8" or granularity == "token" else 0
    stored, scale = fa.quantize_kv(x, kind, granularity)
    assert scale.shape == shape and scale.dtype == torch.float32 and (scale > 0).all()
    half_step = x.abs() / 16 + scale / 1024 if kind == "fp8" else scale * 0.5001
    assert ((fa.dequantize_kv(stored, scale) - x).abs() <= half_step)[~x.isnan()].all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("granularity", ["tensor", "head", "channel", "token"])
@pytest.mark.parametrize("paged", [False, True])
def test_appending_stores_what_quantize_kv_would(kind, granularity, paged):
    q, k, v = torch.randn(2, 3, 4, 16), torch.randn(2, 8, 2, 16), torch.randn(2, 8, 2, 16)
    (k_full, k_scale), (v_full, v_scale) = (fa.quantize_kv(x, kind, granularity) for x in (k, v))
    want = [k_full, v_full, k_scale, v_scale]
    got = [x.clone() for x in want]
    for x in got:
        if x.shape[1] == 8:
            x[:, 5:] = 0
    k_cache, v_cache, *scales = (x.view(4, 4, *x.shape[2:]) if paged and x.shape[1] == 8 else x for x in got)
    out = fa.flash_attn_with_kvcache(
        q, k_cache, v_cache, k[:, 5:], v[:, 5:], cache_seqlens=5, causal=True,
        block_table=torch.arange(4).view(2, 2) if paged else None, k_scale=scales[0], v_scale=scales[1],
    )  # fmt: skip
    assert all(torch.equal(a.double(), b.double()) for a, b in zip(got, want, strict=True))
    exact = fa.dequantize_kv(k_full, k_scale), fa.dequantize_kv(v_full, v_scale)
    torch.testing.assert_close(out, fa.flash_attn_func(q, *exact, causal=True))


def test_keys_and_values_may_be_stored_differently():
    q, k, v = torch.randn(1, 1, 4, 32), torch.randn(1, 70, 2, 32), torch.randn(1, 70, 2, 32)
    stored, scale = fa.quantize_kv(v, "int4")
    out = fa.flash_attn_with_kvcache(q, k, stored, v_scale=scale.half())
    torch.testing.assert_close(out, fa.flash_attn_func(q, k, fa.dequantize_kv(stored, scale.half())))


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("dtype is 'int2'", (torch.ones(1, 1, 8), "int2")),
        ("granularity is 'page'", (torch.ones(1, 1, 8), "int8", "page")),
        ("int4 needs a multiple of 8", (torch.ones(1, 1, 12), "int4")),
        ("x has shape", (torch.ones(8),)),
        ("x has dtype", (torch.ones(1, 1, 8, dtype=torch.int8),)),
    ],
)
def test_quantize_kv_refuses(message, arguments):
    with pytest.raises((ValueError, TypeError), match=message):
        fa.quantize_kv(*arguments)


def test_autocast_does_not_quantise_new_tokens_twice():
    cache, q = torch.zeros(1, 4, 1, 8, dtype=torch.int8), torch.ones(1, 1, 1, 8)
    scales = dict.fromkeys(["k_scale", "v_scale"], torch.ones(()))
    with torch.autocast("cpu"), pytest.raises(TypeError, match=r"k has dtype torch\.int8"):
        fa.flash_attn_with_kvcache(q, cache, cache, q.char(), q.char(), cache_seqlens=0, **scales)


@pytest.mark.parametrize(
    ("granularity", "shape"),
    [("token", (45, 16, 4, 32)), ("channel", (1, 700, 4, 32)), ("head", (700, 4, 32)), ("tensor", (2, 3, 99, 4, 32))],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_large_cache_is_quantised_in_pieces_to_the_same_bits(kind, granularity, shape, monkeypatch):
    x = torch.randn(shape).bfloat16()
    whole, whole_scale = fa.quantize_kv(x, kind, granularity)
    monkeypatch.setattr(quantization, "_PIECE", 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        stored, scale = fa.quantize_kv(x, kind, granularity)
    changes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert stored.nbytes <= max(accumulate(changes)) <= 2 * x.nbytes
    assert torch.equal(stored.view(torch.int8), whole.view(torch.int8)) and torch.equal(scale, whole_scale)
