"""A plan serves every length of its form, and accepts only what a fresh plan would."""

import os
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat import fa3, vllm
from flash_attn_compat._core.append.op import APPEND
from flash_attn_compat._core.attention import arguments
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.attention.request import Request
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from flash_attn_compat._core.dispatch import shortcuts
from flash_attn_compat._core.dispatch.planner import Plan
from flash_attn_compat._core.precision import matmul_precision
from flash_attn_compat.linear import chunk_gated_delta_rule

OPS = ATTENTION, APPEND, DELTA_RULE
IN_PYTHON = mock.patch.multiple(shortcuts, describe=lambda *_: None, may_be_set=lambda _: True)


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


def with_options(n, m):
    call = {"q": torch.randn(2, n, 4, 8), "k": torch.randn(2, m, 2, 8), "v": torch.randn(2, m, 2, 16)}
    call |= {"softmax_scale": 0.3, "causal": False, "softcap": 0.0, "dropout_p": 0.0, "return_attn_probs": False}
    return fa.flash_attn_func, call | {"alibi_slopes": torch.rand(4), "s_aux": torch.rand(4)}


def delta_rule(n, m):
    call = dict(zip("qkv", torch.randn(3, 2, n, 2, 8), strict=True))
    return chunk_gated_delta_rule, call | {"g": -torch.rand(2, n, 2), "beta": torch.rand(2, n, 2)}


CALLS = dense, packed, paged, appending, with_options, delta_rule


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


class Subclass(torch.Tensor):
    pass


def changed(rng, x):
    if not torch.is_tensor(x):
        return rng.choice([-2, 0, 1, 2**31, 2**70, 0.5, None])
    axis = rng.randrange(x.dim())
    return rng.choice([
        lambda: x.narrow(axis, 0, rng.choice([0, 1, x.shape[axis] - 1])),
        lambda: torch.cat([x, x.narrow(axis, 0, 1)], axis),
        lambda: x.unsqueeze(axis),
        lambda: x.select(axis, 0),
        lambda: x.narrow(axis, 0, 1).expand(x.shape),
        lambda: torch.stack([x, x], -1)[..., 1],
        lambda: x.to(rng.choice([torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.int64])),
        lambda: x.view(torch.int4) if x.dtype == torch.int8 else x.to(torch.int8),
        lambda: x.to("meta"),
        lambda: cut(x.clone(), rng.choice([x.nbytes, 1])),
        lambda: cut(torch.stack([x, x], axis).select(axis, 1), 1),
        lambda: torch._neg_view(-x) if x.is_floating_point() else x.to_sparse(),
        lambda: torch._efficientzerotensor((2, *x.shape), dtype=x.dtype)[1],
        lambda: x.as_subclass(Subclass),
        lambda: x.requires_grad_(x.is_floating_point()),
        lambda: rng.choice([None, 1, (1, 2)]),
    ])()  # fmt: skip


def cut(x, count):
    x.untyped_storage().resize_(x.untyped_storage().nbytes() - count)
    return x


SETTINGS = [
    lambda: torch.autocast("cpu"),
    lambda: matmul_precision("medium"),
    lambda: fa.use_backend("vanilla"),
    lambda: mock.patch.dict(os.environ, FLASH_ATTN_COMPAT_BACKEND="vanilla"),
    torch.inference_mode,
]


def outcome(build, seed, forget):
    """Of the second of two calls that differ in one respect: its results, caches and backends, or its error."""
    rng, setting = random.Random(seed), nullcontext
    torch.manual_seed(seed)
    function, call = build(rng.randint(1, 6), rng.randint(2, 9))
    function(**call)
    if (name := rng.choice([*call, None])) is None:
        setting = rng.choice(SETTINGS)
    else:
        call[name] = changed(rng, call[name])
    for _ in range(2):  # a refusal must not be forgotten
        forget()
        with setting(), mock.patch.object(Plan, "forward", autospec=True, side_effect=Plan.forward) as forward:
            try:
                results = function(**call)
            except (TypeError, ValueError, NotImplementedError) as error:
                results = type(error)
    if isinstance(results, type):
        return results
    tensors = *(results if isinstance(results, tuple) else [results]), call.get("k_cache"), call.get("v_cache")
    backends = [launch.args[0].backend for launch in forward.call_args_list]
    return backends, [(x.dtype, x.requires_grad, x.is_meta or repr(x.tolist())) for x in tensors if x is not None]


def forget_all():
    for op in OPS:
        op.forget_plans()
    arguments._PARSED.clear()


@pytest.mark.parametrize("shortcut", [True, False])
@pytest.mark.parametrize("build", CALLS)
def test_a_cached_plan_does_what_a_fresh_one_does(build, shortcut):
    refused, seeds = 0, range(150) if shortcut else range(150, 200)
    for seed in seeds:
        with nullcontext() if shortcut else IN_PYTHON:
            cached = outcome(build, seed, lambda: None)
        with IN_PYTHON:
            assert cached == outcome(build, seed, forget_all), seed
        refused += isinstance(cached, type)
    assert 0.2 < refused / len(seeds) < 0.9


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="the extension needs it to describe")
def test_both_descriptions_hold_every_field():
    x = torch.zeros(1, 2, 1, 8)
    plain, calls = Request(x, x, x), []
    for name, field in ATTENTION.fields.items():
        other = x[0] if name in ATTENTION.tensor_names else type(field.default)(not field.default)
        calls.append(plain._replace(**{name: other}))
    natively = {shortcuts.describe(call, ATTENTION._axes, True) for call in (plain, *calls)}
    with IN_PYTHON:
        in_python = {ATTENTION.describe(call, True) for call in (plain, *calls)}
    assert len(natively - {None}) == len(in_python - {None}) == 1 + len(calls)


def test_an_option_in_a_tensor_is_read_on_every_call():
    q, scale, window = torch.randn(1, 6, 2, 8), torch.tensor(0.1), [1, 0]
    fa.flash_attn_func(q, q, q, softmax_scale=scale, window_size=window)
    window[0] = 3
    got = fa.flash_attn_func(q, q, q, softmax_scale=scale.fill_(0.5), window_size=window)
    assert torch.equal(got, fa.flash_attn_func(q, q, q, softmax_scale=0.5, window_size=(3, 0)))
