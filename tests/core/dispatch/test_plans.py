"""A plan serves every length of its form, and accepts only what a fresh plan would."""

import random

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat import fa3, vllm
from flash_attn_compat._core.append.op import APPEND
from flash_attn_compat._core.attention import arguments
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from flash_attn_compat.linear import chunk_gated_delta_rule

OPS = ATTENTION, APPEND, DELTA_RULE


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def dense(n, m):
    masks = {"attn_mask": torch.ones(2, 1, n, m).bool(), "attn_bias": torch.zeros(4, n, m)}
    masks |= {"key_ranges": torch.zeros(2, n, 2).int(), "tree_mask": torch.ones(1, n, n).bool()}
    masks |= {"block_mask": torch.ones(1, 1, -(-n // 2), -(-m // 2)).bool(), "block_size": 2}
    q, k, v = torch.randn(2, n, 4, 8), torch.randn(2, m, 2, 8), torch.randn(2, m, 2, 8)
    return fa3.flash_attn_func, {"q": q, "k": k, "v": v, "qv": torch.randn(2, n, 4, 8), **masks}


def packed(n, m):
    (k, k_scale), (v, v_scale) = map(fa.quantize_kv, torch.randn(2, m, 2, 8))
    call = {"q": torch.randn(n, 4, 8), "k": k, "v": v, "k_scale": k_scale, "v_scale": v_scale}
    call |= {"cu_seqlens_q": ints(0, 1, n), "cu_seqlens_k": ints(0, 1, m), "max_seqlen_q": n, "max_seqlen_k": m}
    return fa.flash_attn_varlen_func, call | {"block_indices": torch.zeros(n, 2, 3).int(), "block_size": 4}


def paged(n, m):
    call = {"q": torch.randn(n, 4, 8), "k": torch.randn(20, 2, 2, 8), "v": torch.randn(20, 2, 2, 8)}
    call |= {"cu_seqlens_q": ints(0, n), "seqused_k": ints(m), "max_seqlen_q": n, "max_seqlen_k": m}
    return vllm.flash_attn_varlen_func, call | {"block_table": torch.arange(m)[None], "window_size": [3, 0]}


def appending(n, m):
    call = dict(zip(("q", "k", "v"), torch.randn(3, 2, n, 2, 8), strict=True))
    call |= {name: torch.zeros(2, n + m, 2, 8) for name in ("k_cache", "v_cache")}
    call |= {name: torch.ones(n + m, 4) for name in ("rotary_cos", "rotary_sin")}
    return fa.flash_attn_with_kvcache, call | {"cache_seqlens": ints(m, 0), "causal": True}


def delta_rule(n, m):
    call = dict(zip("qkv", torch.randn(3, 2, n, 2, 8), strict=True))
    return chunk_gated_delta_rule, call | {"g": -torch.rand(2, n, 2), "beta": torch.rand(2, n, 2)}


CALLS = dense, packed, paged, appending, delta_rule


@pytest.mark.parametrize("build", CALLS)
def test_a_new_length_is_not_parsed_checked_or_routed_again(build, monkeypatch):
    function, call = build(3, 5)
    function(**call)
    monkeypatch.setattr(arguments, "_parse", lambda *_: pytest.fail("parsed again"))
    for op in OPS:
        monkeypatch.setattr(op, "facts", lambda *_: pytest.fail("checked or routed again"))
    for lengths in (4, 9), (7, 2), (1, 13):
        function, call = build(*lengths)
        function(**call)


def spoiled(rng, x):
    if not torch.is_tensor(x):
        return rng.choice([-2, 0, 1, 2**31, 0.5, None])
    axis = rng.randrange(x.dim())
    return rng.choice([
        lambda: x.narrow(axis, 0, rng.choice([0, 1, x.shape[axis] - 1])),
        lambda: torch.cat([x, x.narrow(axis, 0, 1)], axis),
        lambda: x.unsqueeze(axis),
        lambda: x.select(axis, 0),
        lambda: x.to(rng.choice([torch.float16, torch.int16, torch.int64])),
        lambda: x.to("meta"),
        lambda: freed(x.clone()),
    ])()  # fmt: skip


def freed(x):
    x.untyped_storage().resize_(0)
    return x


def outcome(function, call):
    try:
        function(**call)
    except (TypeError, ValueError) as error:
        return str(error)


@pytest.mark.parametrize("build", CALLS)
def test_a_cached_plan_refuses_what_a_fresh_one_refuses(build):
    rng, refused = random.Random(0), 0
    for _ in range(250):
        function, call = build(rng.randint(1, 6), rng.randint(2, 9))
        function(**call)
        name = rng.choice(list(call))
        call[name] = spoiled(rng, call[name])
        cached = outcome(function, call)
        for op in OPS:
            op.forget_plans()
        arguments._PARSED.clear()
        assert (cached is None) == (outcome(function, call) is None), (name, cached)
        refused += cached is not None
    assert refused > 100


def test_an_option_in_a_tensor_is_read_on_every_call():
    q, scale, window = torch.randn(1, 6, 2, 8), torch.tensor(0.1), [1, 0]
    fa.flash_attn_func(q, q, q, softmax_scale=scale, window_size=window)
    window[0] = 3
    got = fa.flash_attn_func(q, q, q, softmax_scale=scale.fill_(0.5), window_size=window)
    assert torch.equal(got, fa.flash_attn_func(q, q, q, softmax_scale=0.5, window_size=(3, 0)))
