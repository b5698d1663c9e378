"""FA4's values: its real signatures over FA3's stand-in. test_fa4_kernels.py has its real checks and compiler."""

import functools
import inspect

import pytest
import torch
from flash_attn.cute import interface

from tests.support.attention import Case

from . import fa3_extension, shared
from .arithmetic import kernel
from .shared import *  # noqa: F403

ARCH = 100


@kernel
def forward(
    q, k, v, *, qv, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, page_table,
    softmax_scale, causal, softcap, window_size_left, window_size_right, learnable_sink, num_splits, return_lse, out,
):  # fmt: skip
    out, lse = fa3_extension.attend(
        q, k, v, None, None, qv, out, cu_seqlens_q, cu_seqlens_k, None, seqused_q, seqused_k, max_seqlen_q,
        max_seqlen_k, page_table, None, None, None, None, None, softmax_scale, causal,
        *sides(window_size_left, window_size_right), 0, softcap, False, learnable_sink,
    )  # fmt: skip
    return out, (lse if qv is None else lse.mT.contiguous()) if return_lse else None, None, None, None


@kernel
def backward(
    *, q, k, v, out, dout, lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q,
    max_seqlen_k, softmax_scale, causal, softcap, window_size_left, window_size_right, deterministic,
):  # fmt: skip
    fa3_extension.differentiate(
        dout, q, k, v, out, lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, softmax_scale, causal,
        *sides(window_size_left, window_size_right), softcap,
    )  # fmt: skip


def sides(*window):
    return [-1 if side is None else side for side in window]


def behind(real, stand_in):
    signature = inspect.signature(real)

    @functools.wraps(real)
    def call(*args, **kwargs):
        given, known = signature.bind(*args, **kwargs).arguments, inspect.signature(stand_in).parameters
        assert all(x is signature.parameters[name].default for name, x in given.items() if name not in known)
        first = [given.pop(name) for name in "qkv"] if stand_in is forward else []
        return stand_in(*first, **{name: x for name, x in given.items() if name in known})

    return call


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(interface, "_flash_attn_fwd", behind(interface._flash_attn_fwd, forward))
    monkeypatch.setattr(interface, "_flash_attn_bwd", behind(interface._flash_attn_bwd, backward))


def declines(case, lse):
    irregular = case.head_dim % 16 or case.head_dim_v % 16
    if case.chunk or (case.qv and case.head_dim_v != 512):
        return True
    if case.page_size and (case.page_size >= 64 or case.window[0] >= 0):
        return True
    return case.alibi or case.leftpad or (irregular if case.page_size else case.batch_idx)


def test_used_tokens():
    shared.check_used_tokens()


def test_a_backward_pass_that_exceeds_shared_memory_is_declined(gpu):
    gpu(120)
    sizes = [n for n in (128, 160, 168, 256) if shared.served(Case(head_dim=n), torch.half, backward=True)]
    assert sizes == [128, 160] and shared.served(Case(head_dim=256), torch.half)


def test_qv():
    shared.check_qv()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_sinks_of_any_dtype(dtype):
    q, k, v = (shared.randn(2, 9, 4, 32) for _ in "qkv")
    shared.agrees_with_vanilla(shared.fa.flash_attn_func, q=q, k=k, v=v, s_aux=torch.randn(4).to(dtype))
