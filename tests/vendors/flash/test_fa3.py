"""FA3's real Python wrapper, from the folder that FA3_SOURCE names, over a stand-in for its extension."""

import inspect
import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

import pytest
import torch

from flash_attn_compat import explain, fa3
from tests.support.attention import CASES, run

from . import arithmetic, fa3_extension, shared
from .shared import *  # noqa: F403
from .shared import ints, randn

ARCH = 90
sys.modules |= {name: ModuleType(name) for name in ("flash_attn_3", "flash_attn_3._C")}
sys.modules["flash_attn_3_cuda"] = fa3_extension.Early
_spec = spec_from_file_location("flash_attn_interface", f"{os.environ['FA3_SOURCE']}/flash_attn_interface.py")
wrapper = sys.modules["flash_attn_interface"] = module_from_spec(_spec)
_spec.loader.exec_module(wrapper)
EARLY = "qv" not in inspect.signature(wrapper.flash_attn_func).parameters
if not EARLY:
    wrapper.flash_attn_3_cuda = wrapper.flash_attn_3_gpu = fa3_extension


def declines(case, lse):
    size, size_v = case.head_dim, case.head_dim_v or case.head_dim
    exact = size % 8 == size_v % 8 == 0 and (size == size_v or (size <= 64 < size_v and not EARLY))
    too_new = EARLY and (case.chunk or case.qv)
    no_backward = case.chunk or case.deterministic
    if case.page_size and case.chunk and case.window[0] >= 0:
        return True
    return case.alibi or too_new or (case.page_size and not exact) or (no_backward and lse and case.differentiable)


def test_append_is_one_call():
    shared.check_fused_append(position_of_new_k=3)


def test_used_tokens():
    shared.check_used_tokens()


def test_ampere_pads_a_v_head_size(gpu):
    gpu(80)
    run(CASES["head-dim-v-smaller"], "flash_attn", torch.half, may_decline=False)


@pytest.mark.parametrize("same_offsets", [True, False])
def test_varlen_append(same_offsets):
    offsets = ints(0, 4, 4, 6)
    shared.agrees_with_vanilla(
        fa3.flash_attn_with_kvcache, q=randn(7, 4, 32), k_cache=randn(9, 8, 2, 32), v_cache=randn(9, 8, 2, 32),
        k=randn(7, 2, 32), v=randn(7, 2, 32), cache_seqlens=ints(9, 3, 0), page_table=torch.randperm(9).view(3, 3),
        cu_seqlens_q=offsets, cu_seqlens_k_new=offsets if same_offsets else ints(0, 2, 5, 7), max_seqlen_q=4,
        rotary_cos=randn(24, 8), rotary_sin=randn(24, 8), rotary_seqlens=ints(2, 0, 5), causal=True,
    )  # fmt: skip
    ((_, args, _),) = arithmetic.calls
    assert (args[3] is not None) == (same_offsets and not EARLY)


def test_determinism_is_declined_by_builds_that_would_ignore_it():
    q = randn(1, 4, 2, 32).requires_grad_()
    reasons = explain(fa3.flash_attn_func, q, q, q, deterministic=True).declined["flash_attn"]
    assert any(reason.startswith("FA3 ignores deterministic=True") for reason in reasons)


def test_chunks_and_qv():
    q, k, v = (randn(2, n, 2, 32) for n in (20, 33, 33))
    if EARLY:
        route = explain(fa3.flash_attn_func, q, k, v, attention_chunk=8)
        assert "FA3 is too old for attention_chunk" in route.declined["flash_attn"]
    else:
        shared.agrees_with_vanilla(fa3.flash_attn_func, q=q, k=k, v=v, attention_chunk=8, causal=True)
        shared.check_qv()


@pytest.mark.parametrize("append", [False, True])
def test_fp8_goes_to_the_fp8_kernels(append, gpu):
    q, k_cache, v_cache, k, v = (randn(2, n, 2, 32).to(torch.float8_e4m3fn) for n in (3, 30, 30, 3, 3))
    kwargs = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": ints(20, 7), "causal": True}
    kwargs |= {f"{name}_descale": torch.rand(2, 2) + 0.5 for name in "qkv"} | ({"k": k, "v": v} if append else {})
    shared.agrees_with_vanilla(fa3.flash_attn_with_kvcache, **kwargs)
    ((_, args, _),) = arithmetic.calls
    assert args[0].dtype == q.dtype and args[1].dtype == q.dtype
    assert explain(fa3.flash_attn_func, q.bfloat16(), k_cache, v_cache, backend="flash_attn").backend is None
    gpu(80)
    assert explain(fa3.flash_attn_with_kvcache, **kwargs, backend="flash_attn").backend is None


def test_a_build_without_some_kernels(monkeypatch):
    flags = {f"FLASHATTENTION_DISABLE_{name}": name != "LOCAL" for name in ("SOFTCAP", "SPLIT", "APPENDKV", "LOCAL")}
    monkeypatch.setitem(sys.modules, "flash_attn_config", ModuleType("flash_attn_config"))
    sys.modules["flash_attn_config"].CONFIG = {"build_flags": flags}
    route = explain(fa3.flash_attn_func, *(randn(1, 4, 2, 32) for _ in "qkv"), softcap=5.0)
    assert "FA3 was built with DISABLE_SOFTCAP" in route.declined["flash_attn"]
    run(CASES["decode-append"], "flash_attn", torch.half, may_decline=False)
    ((_, args, _),) = arithmetic.calls
    assert args[3] is None and args[-3] == 1  # k_new and num_splits
