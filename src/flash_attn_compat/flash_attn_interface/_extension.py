"""`flash_attn_gpu`: the five entry points of flash-attn 2.8's compiled extension, in its argument order."""

import torch
from torch import Tensor

from .._core.attention.outputs import fill
from .._core.checks import check_tensor
from .._core.dispatch.buffers import check_buffer
from . import _functions as interface
from ._earlier_passes import added_later

_SOFTCAP, _ALIBI, _WINDOW = {"softcap": 0.0}, {"alibi_slopes": None}, {"left": -1, "right": -1}
_earlier_backward = added_later(_SOFTCAP, {"deterministic": False}, _ALIBI, _WINDOW, {"rng_state": None})


@added_later(_SOFTCAP, _ALIBI, _WINDOW)
def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, alibi_slopes: Tensor | None,
    dropout_p: float, softmax_scale: float, causal: bool, left: int, right: int, softcap: float,
    return_softmax: bool, generator: torch.Generator | None, /,
) -> list[Tensor]:  # fmt: skip
    _check(generator, out, q)
    result, *others = interface._flash_attn_forward(
        q, k, v, dropout_p, softmax_scale, causal, left, right, softcap, alibi_slopes, return_softmax
    )
    return [_into(out, result), *others]


@added_later({"leftpad_k": None}, _SOFTCAP, {"block_table": None}, _ALIBI, {"seqused_k": None}, _WINDOW)
def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    seqused_k: Tensor | None, leftpad_k: Tensor | None, block_table: Tensor | None, alibi_slopes: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float, zero_tensors: bool,
    causal: bool, left: int, right: int, softcap: float, return_softmax: bool, generator: torch.Generator | None, /,
) -> list[Tensor]:  # fmt: skip
    _check(generator, out, q)
    result, *others = interface._flash_attn_varlen_forward(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, left, right,
        softcap, alibi_slopes, return_softmax, block_table=block_table, leftpad_k=leftpad_k, seqused_k=seqused_k,
    )  # fmt: skip
    return [_into(out, result, None if zero_tensors else cu_seqlens_q), *others]


@_earlier_backward
def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, alibi_slopes: Tensor | None,
    dropout_p: float, softmax_scale: float, causal: bool, left: int, right: int, softcap: float,
    deterministic: bool, generator: torch.Generator | None, rng_state: Tensor | None, /,
) -> list[Tensor]:  # fmt: skip
    _check(generator)
    dq, dk, dv = _buffer(dq, q), _buffer(dk, k), _buffer(dv, v)
    softmax_d = interface._flash_attn_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv,
        dropout_p, softmax_scale, causal, left, right, softcap, alibi_slopes, deterministic, rng_state,
    )  # fmt: skip
    return [dq, dk, dv, softmax_d]


@_earlier_backward
def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None, max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float,
    zero_tensors: bool, causal: bool, left: int, right: int, softcap: float,
    deterministic: bool, generator: torch.Generator | None, rng_state: Tensor | None, /,
) -> list[Tensor]:  # fmt: skip
    _check(generator)
    dq, dk, dv = _buffer(dq, q), _buffer(dk, k), _buffer(dv, v)
    softmax_d = interface._flash_attn_varlen_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, left, right, softcap, alibi_slopes, deterministic, rng_state, zero_tensors,
    )  # fmt: skip
    return [dq, dk, dv, softmax_d]


def fwd_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, cache_seqlens: Tensor | None,
    rotary_cos: Tensor | None, rotary_sin: Tensor | None, cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None, block_table: Tensor | None, alibi_slopes: Tensor | None, out: Tensor | None,
    softmax_scale: float, causal: bool, left: int, right: int, softcap: float,
    rotary_interleaved: bool, num_splits: int, /,
) -> list[Tensor]:  # fmt: skip
    _check(None, out, q)
    result, lse = interface.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table,
        softmax_scale, causal, (left, right), softcap, rotary_interleaved, alibi_slopes, num_splits,
        return_softmax_lse=True,
    )  # fmt: skip
    return [_into(out, result), lse]


def _check(generator: torch.Generator | None, out: Tensor | None = None, q: Tensor | None = None) -> None:
    if generator is not None:
        raise NotImplementedError("generator must be None; dropout draws from the device's default generator")
    if out is not None and q is not None:
        check_tensor("q", q)
        check_buffer("out", out, q.shape, q.dtype, q.device)


def _into(out: Tensor | None, result: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    return result if out is None else fill(out, result, cu_seqlens)


def _buffer(given: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if given is None else given
