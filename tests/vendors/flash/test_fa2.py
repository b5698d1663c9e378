"""FA2's real Python wrapper, whichever version is installed, over a stand-in for its extension."""

import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat import flash_attn_interface
from tests.support.attention import CASES, Case, prepare, run
from tests.support.attention.oracle import visible

from . import arithmetic, fa2_extension, shared
from .shared import *  # noqa: F403
from .shared import randn

ARCH = 80
sys.modules["flash_attn_2_cuda"] = fa2_extension


def moves_the_window(seqlen_q, seqlen_k, causal, window):
    """Whether the stand-in, given this window as it is, would mask other keys than the documented ones."""
    q, k = torch.empty(seqlen_q, 1, 8), torch.empty(seqlen_k, 1, 8)
    options = fa2_extension.Options(q, 1, seqlen_q, seqlen_k, None, 0, 1.0, causal, *window, 0.0)
    return not torch.equal(options.softmax(0, q, k).visible, visible(seqlen_q, seqlen_k, causal, window))


def declines(case, lse):
    if case.chunk or case.qv or case.unused_queries:
        return True
    if case.page_size:
        padded = case.head_dim % 8 or case.head_dim_v not in (0, case.head_dim)
        unsafe = lse or case.sinks or max(queries for queries, _ in case.lengths) > 1
        return case.page_size % 256 or padded or case.leftpad or (case.layout == "varlen" and unsafe)
    if case.layout == "varlen":
        return False
    q, k, _ = prepare(case, torch.half)[0].tensors.values()
    return q.numel() and k.numel() and moves_the_window(q.shape[1], k.shape[1], case.causal, case.window)


def test_declines_exactly_the_windows_that_it_would_move():
    for seqlen_q, seqlen_k, left, right in product((1, 3, 4, 6), (1, 2, 4), (-1, 0, 1, 4), range(-1, 7)):
        case = Case(lengths=((seqlen_q, seqlen_k),), window=(left, right), heads=(1, 1), head_dim=8)
        assert shared.served(case, torch.half) != moves_the_window(seqlen_q, seqlen_k, False, (left, right)), case
        run(replace(case, layout="varlen"), "flash_attn", torch.half, backward=False, may_decline=False)


@pytest.mark.parametrize("layout", ["dense", "varlen", "cache"])
@pytest.mark.parametrize("window", [(-1, 0), (500, 0)])
def test_causal_alibi_has_the_documented_lse(layout, window):
    case = Case(layout, ((5, 60), (5, 60)), window=window, alibi="batch", sinks=True)
    run(case, "flash_attn", torch.half, may_decline=False)


@pytest.mark.parametrize("slopes", [torch.rand(1, 4), torch.rand(4).half(), torch.rand(4, 2).T.double()])
def test_alibi_slopes_in_any_form(slopes):
    q, k, v = (randn(2, 9, 4, 32).requires_grad_() for _ in "qkv")
    shared.agrees_with_vanilla(fa.flash_attn_func, q=q, k=k, v=v, alibi_slopes=slopes)


@pytest.mark.parametrize("heads", [(2, 2), (4, 2)])
def test_a_paged_varlen_call_cannot_write_outside_its_lse(heads):
    case = Case("varlen", ((0, 5), (0, 9), (1, 0)), heads=heads, page_size=256, causal=True)
    run(case, "flash_attn", torch.half, lse=False, may_decline=False)
    assert not shared.served(replace(case, lengths=((300, 300), (200, 5))), torch.half, lse=False)


def test_leftpad_over_a_full_cache():
    q, k, v = randn(2, 1, 4, 32), randn(2, 16, 2, 32), randn(2, 16, 2, 32)
    shared.agrees_with_vanilla(fa.flash_attn_with_kvcache, q=q, k_cache=k, v_cache=v, cache_leftpad=shared.ints(3, 0))


@pytest.mark.skipif(fa2_extension.OLD, reason="ROCm needs 2.7.3")
def test_rocm_gets_lengths_as_offsets(monkeypatch):
    """Its kernels ignore seqused_k."""
    monkeypatch.setattr(torch.version, "hip", "6.4")
    shared.check_pages_with_lengths((0, 7, 12))
    ((_, args, _),) = arithmetic.calls
    assert args[5].tolist() == [0, 300, 340] and args[6] is None


@pytest.mark.skipif(fa2_extension.OLD, reason="ROCm needs 2.7.3")
def test_rocm_sees_a_cache_that_has_no_lengths(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    q, k, v = randn(2, 1, 4, 32), randn(2, 16, 2, 32), randn(2, 16, 2, 32)
    shared.agrees_with_vanilla(fa.flash_attn_with_kvcache, q=q, k_cache=k, v_cache=v)


@pytest.mark.skipif(fa2_extension.OLD, reason="ROCm needs 2.7.3")
def test_rocm_leaves_q_unrotated(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    q, k, v, k_cache, v_cache = (randn(2, n, 2, 32) for n in (1, 1, 1, 16, 16))
    before = q.clone()
    fa.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, randn(16, 8), randn(16, 8), 5, backend="flash_attn")
    ((_, args, _),) = arithmetic.calls
    assert args[6] is not None and torch.equal(q, before)  # the kernel was given rotary_cos


@pytest.mark.parametrize("name", ["decode-pages-256", "speculative", "decode-freed-large-pages"])
def test_pages_avoid_the_host_read_of_later_releases(name, monkeypatch):
    monkeypatch.setattr("flash_attn.__version__", "2.8.4")
    run(CASES[name], "flash_attn", torch.half, lse=False, may_decline=False)
    assert not shared.served(CASES[name], torch.half, lse=True)


@pytest.mark.parametrize("return_softmax", [False, True])
def test_separate_passes_repeat_the_dropout(return_softmax):
    """As ring attention calls them. FA2 takes both, unless the forward pass must show its mask."""
    q, k, v = randn(1, 32, 1, 32), randn(1, 32, 1, 32), torch.eye(32).half()[None, :, None]
    options = 0.5, 0.2, False, -1, -1, 0.0, None
    out, lse, _, state = flash_attn_interface._flash_attn_forward(q, k, v, *options, return_softmax)
    grads = [torch.empty_like(q) for _ in "qkv"]
    flash_attn_interface._flash_attn_backward(v, q, k, v, out, lse, *grads, *options, False, state)
    assert [name for name, *_ in arithmetic.calls] == ([] if return_softmax else ["fwd", "bwd"])
    torch.testing.assert_close(grads[2].squeeze(), out.squeeze().T)


def test_append_is_one_call():
    shared.check_fused_append(position_of_new_k=3)


@pytest.mark.parametrize("varlen", [False, True])
def test_backward_repeats_the_dropout(varlen):
    """With v the identity, out holds the weights that survived, and so does dv for dout the identity."""
    q, k, v = randn(1, 32, 1, 32), randn(1, 32, 1, 32), torch.eye(32).half()[None, :, None].requires_grad_()
    offsets = shared.ints(0, 32)
    if varlen:
        out = fa.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 32, 32, 0.5, backend="flash_attn")
    else:
        out = fa.flash_attn_func(q, k, v, 0.5, backend="flash_attn")
    out.backward(v.detach().view_as(out))
    assert 0.4 < (out == 0).float().mean() < 0.6
    torch.testing.assert_close(v.grad.squeeze(), out.squeeze().T)


def test_compiled():
    compiled = torch.compile(fa.flash_attn_func, fullgraph=True, backend="aot_eager")
    q, k, v = (randn(2, 9, 2, 32).requires_grad_() for _ in "qkv")
    shared.agrees_with_vanilla(compiled, q=q, k=k, v=v, causal=True)
    assert len(arithmetic.calls) == 2


def test_without_its_extension_the_package_is_skipped():
    """A new process has no stand-in, so this is a real wheel that fails to import."""
    script = "from flash_attn_compat._backends.flash import attention as flash; print(flash.BACKEND.unavailable())"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "FA2 is installed but fails to import (ModuleNotFoundError: No module named 'flash_attn_2_cuda')" in printed


def test_behind_the_import_alias():
    script = (
        "import sys, torch, flash_attn_compat as fa\n"
        "from flash_attn_compat._backends.flash import attention as flash\n"
        "from tests.vendors.flash import arithmetic, fa2_extension\n"
        "sys.modules['flash_attn_2_cuda'], flash.BACKEND.devices = fa2_extension, ('cpu',)\n"
        "torch.cuda.get_device_capability = lambda device: (8, 0)\n"
        "fa.install(fa3=True)\n"
        "from flash_attn import flash_attn_func\n"
        "assert flash_attn_func is fa.flash_attn_func\n"
        "flash_attn_func(*torch.randn(3, 1, 4, 2, 32).half())\n"
        "assert [name for name, *_ in arithmetic.calls] == ['fwd']\n"
        "assert flash.BACKEND.details()[1] == 'FA3 is not installed'\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
