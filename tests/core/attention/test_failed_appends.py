"""A call that raises leaves the caches and their scales as they were, whatever the cause."""

import random

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import flash_attn_compat as fa
from flash_attn_compat import fa3, vllm
from flash_attn_compat._core.attention.op import ATTENTION

WRITTEN = ("k_cache", "v_cache", "k_scale", "v_scale")


def appending_call(seed):
    rng = random.Random(seed)
    new, paged = rng.randint(1, 3), rng.random() < 0.5
    call = {"q": torch.randn(2, new, 4, 16), "k": torch.randn(2, new, 2, 16), "v": torch.randn(2, new, 2, 16)}
    call |= {f"{name}_cache": torch.randn(*((6, 4) if paged else (2, 12)), 2, 16) for name in "kv"}
    call["cache_seqlens"] = torch.tensor([rng.randint(0, 9), rng.randint(0, 9)])
    if paged:
        call["block_table"] = torch.randperm(6).view(2, 3)
    if rng.random() < 0.5:
        call |= {"rotary_cos": torch.rand(12, 4), "rotary_sin": torch.rand(12, 4)}
    if rng.random() < 0.7:
        form = rng.choice(["int8", "int4", "fp8"]), rng.choice(["token", "token", "channel"])
        for name in "kv":
            call[f"{name}_cache"], call[f"{name}_scale"] = fa.quantize_kv(call[f"{name}_cache"], *form)
    return call


def contents(call):
    return {name: call[name].clone().view(torch.uint8) for name in WRITTEN if name in call}


def expanded_v_cache(call):
    call["v_cache"] = call["v_cache"][:1].expand_as(call["v_cache"])


def frozen(name):
    def spoil(call):
        with torch.inference_mode():
            call[name] = call[name].clone() if name in call else torch.ones(())

    return spoil


def queries_in(cache, q):
    return cache.view(-1).view(q.dtype)[: q.shape[-1]].expand_as(q)


def not_finite(call):
    call["v"] /= 0
    call["q"][:] = torch.nan


FAULTS = {
    "a full cache": lambda call: call["cache_seqlens"][1:].fill_(12),
    "a short rotary table": lambda call: call.update(rotary_cos=torch.ones(0, 4), rotary_sin=torch.ones(0, 4)),
    "a bad row": lambda call: call.update(cache_batch_idx=torch.tensor([0, 2])),
    "bad sinks": lambda call: call.update(s_aux=torch.ones(3)),
    "a block mask that is too small": lambda call: call.update(block_mask=torch.ones(1, 1, 3, 0).bool(), block_size=1),
    "a backend that declines": lambda call: call.update(softcap=2.0, backend="torch"),
    "freed values": lambda call: call["v"].untyped_storage().resize_(0),
    "an expanded cache": expanded_v_cache,
    "one tensor as both caches": lambda call: call.update(v_cache=call["k_cache"]),
    "queries that lie in a cache": lambda call: call.update(q=queries_in(call["k_cache"], call["q"])),
    "a cache from inference mode": frozen("v_cache"),
    "failed verification": not_finite,
}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_written(fault, seed):
    call = appending_call(seed)
    FAULTS[fault](call)
    before = contents(call)
    with pytest.raises((ValueError, NotImplementedError, fa.VerificationError)), fa.verify():
        fa.flash_attn_with_kvcache(**call)
    assert_close(contents(call), before, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_append_is_undone_if_the_kernel_fails(error, seed, monkeypatch):
    def fail(request):
        raise error

    monkeypatch.setattr(ATTENTION.reference, "forward", fail)
    call = appending_call(seed)
    before = contents(call)
    with pytest.raises(error):
        fa.flash_attn_with_kvcache(**call, backend="vanilla")
    assert_close(contents(call), before, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize("name", "qkv")
def test_a_tangent_is_refused_before_the_append(name, backend):
    call = appending_call(0)
    before, x = contents(call), call[name]

    def append(x):
        return fa.flash_attn_with_kvcache(**call | {name: x}, backend=backend)

    with pytest.raises(NotImplementedError, match="through appending"):
        torch.func.jvp(append, (x,), (x,))
    with pytest.raises(NotImplementedError, match="through appending"), forward_ad.dual_level():
        append(forward_ad.make_dual(x, x))
    assert_close(contents(call), before, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["k_cache", "v_cache"])
@pytest.mark.parametrize("name", ["k", "v"])
def test_new_tokens_may_be_a_view_of_a_cache(name, source):
    plain = {"q": torch.randn(2, 3, 4, 16), "k": torch.randn(2, 3, 2, 16), "v": torch.randn(2, 3, 2, 16)}
    plain |= {"k_cache": torch.randn(2, 12, 2, 16), "v_cache": torch.randn(2, 12, 2, 16)}
    aliased = {key: x.clone() for key, x in plain.items()}
    aliased[name], plain[name] = aliased[source][:, 3:6], plain[source][:, 3:6].clone()
    got, want = (fa.flash_attn_with_kvcache(**call, cache_seqlens=4) for call in (aliased, plain))
    assert_close((got, contents(aliased)), (want, contents(plain)), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["cpu", "torch", "vanilla"])
def test_the_values_may_be_the_first_channels_of_the_keys(backend):
    q, k, cache = torch.randn(2, 3, 4, 16), torch.randn(2, 3, 1, 16), torch.zeros(2, 12, 1, 16)
    v, options = k[..., :8].clone(), {"cache_seqlens": 0, "backend": backend}
    with pytest.raises(ValueError, match="v_cache overlaps k_cache"):
        fa.flash_attn_with_kvcache(q, cache, cache[..., :8], k, -v, **options)
    assert not cache.any()
    assert_close(fa.flash_attn_with_kvcache(q, cache, cache[..., :8], k, v, **options), fa.flash_attn_func(q, k, v))


def test_per_token_scales_need_memory_of_their_own():
    q, cache = torch.randn(2, 1, 2, 16), torch.zeros(2, 2, 12, 2, 16, dtype=torch.int8)
    both = torch.ones(2, 12, 2, 2)

    def append(k_scale, v_scale):
        return fa.flash_attn_with_kvcache(q, *cache, q, q * 9, cache_seqlens=0, k_scale=k_scale, v_scale=v_scale)

    with pytest.raises(ValueError, match="v_scale overlaps k_scale"):
        append(both[..., :1], both[..., :1])
    assert not cache.any() and both.eq(1).all()
    assert_close(append(both[..., :1], both[..., 1:]), q * 9, rtol=0, atol=0.15)  # half a step of int8
    shared = torch.tensor(0.25)  # an append does not write to this one
    assert_close(append(shared, shared), (q * 36).round() / 4)


@pytest.mark.parametrize(
    ("make_out", "message"),
    [
        (lambda call: call["q"], "out overlaps q;"),
        (lambda call: torch._efficientzerotensor(call["q"].shape), "out stands for zeros"),
        (lambda call: call["k_cache"].view(2, 6, 4, 16)[:, 2:3], "out overlaps k_cache"),
        (lambda call: call["q"][:1].clone().expand(2, -1, -1, -1), "out is an expanded view"),
        (lambda call: torch.zeros_like(call["q"], requires_grad=True), "out is a leaf that requires a gradient"),
        (lambda call: torch.zeros(3, 1, 4, 16, requires_grad=True)[:2], "out cannot be written in place"),
        (lambda call: call["q"].requires_grad_().new_zeros(2, 2, 1, 4, 16).unbind()[0], "out cannot be written"),
    ],
)
def test_an_out_that_cannot_be_filled_is_refused_first(make_out, message):
    call = {"q": torch.randn(2, 1, 4, 16), "k": torch.randn(2, 1, 2, 16), "v": torch.randn(2, 1, 2, 16)}
    call |= {"k_cache": torch.randn(2, 12, 2, 16), "v_cache": torch.randn(2, 12, 2, 16)}
    before = contents(call)
    with pytest.raises(ValueError, match=message):
        vllm.flash_attn_with_kvcache(**call, cache_seqlens=3, out=make_out(call))
    assert_close(contents(call), before, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
def test_an_empty_rotary_table_serves_a_call_without_tokens(backend):
    options = {"rotary_cos": torch.ones(0, 4), "rotary_sin": torch.ones(0, 4), "cache_seqlens": 0, "backend": backend}
    q, caches = torch.randn(2, 0, 2, 16), torch.randn(2, 2, 12, 2, 16)
    assert fa.flash_attn_with_kvcache(q, *caches, q, q, **options).shape == q.shape
    padding, offsets = torch.randn(3, 2, 16), torch.zeros(3, dtype=torch.int32)
    options |= {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "max_seqlen_q": 0}
    with pytest.raises(ValueError, match="rotary_cos has 0 positions"):
        fa3.flash_attn_with_kvcache(padding, *caches, padding, padding, **options)


def test_a_freed_page_may_not_hold_a_visible_or_a_new_token():
    q, cache = torch.randn(1, 1, 1, 8), torch.randn(2, 4, 16, 1, 8)
    options = {"block_table": torch.tensor([[-1, -1, 2, 3]]), "window_size": (15, 0)}
    want = fa.flash_attn_func(q, cache[0, 3:], cache[1, 3:])
    assert_close(fa.flash_attn_with_kvcache(q, *cache, cache_seqlens=64, **options), want)
    with pytest.raises(ValueError, match=r"block_table\[0, 1\] = -1"):
        fa.flash_attn_with_kvcache(q, *cache, cache_seqlens=47, **options)
    with pytest.raises(ValueError, match=r"block_table\[0, 1\] = -1"):
        fa.flash_attn_with_kvcache(q, *cache, *torch.randn(2, 1, 33, 1, 8), cache_seqlens=31, **options)
