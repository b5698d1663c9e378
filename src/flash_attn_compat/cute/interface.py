"""FlashAttention-4's functions, with the signatures of 4.0.0b43, on top of FlashAttention-3's.

`pack_gqa`, `config`, `min_seqlen_k`, `seqlen_k_per_split` and the `scheduler_metadata` and `gather_bwd` arguments only
schedule work on a GPU, and are ignored. Score and mask functions, block sparsity and gathered keys raise.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import fa3
from .._core.checks import FLOATS, check_dtype, check_shape, check_tensor
from .._core.dispatch.buffers import check_buffer
from .._core.mirror.earlier_releases import earlier_order
from .._core.mirror.left_out import left_out

__all__ = ["BlockScales", "TensorwiseScales", "flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func"]

Window = tuple[int | None, int | None]
_SCORES = ("softmax_scale", "causal", "window_size", "learnable_sink", "softcap")


class TensorwiseScales(NamedTuple):
    """Factors (batch, heads_k) that dequantise fp8 inputs."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def _dense_before_qv(fourth: Any, fifth: Any = None, *others: Any) -> tuple[str, ...] | None:
    return _SCORES if isinstance(fourth, (int, float)) or isinstance(fifth, bool) else None


def _varlen_before_qv(fourth: Any, fifth: Any = None, *others: Any) -> tuple[str, ...] | None:
    if not isinstance(fourth, Tensor) or fourth.is_floating_point():
        return None
    # The copy inside flash-attn 2.8 had no max_seqlen either.
    bounds = () if any(isinstance(x, Tensor) and x.dim() for x in others[:2]) else ("max_seqlen_q", "max_seqlen_k")
    return "cu_seqlens_q", "cu_seqlens_k", *bounds, "seqused_q", "seqused_k", "page_table", *_SCORES


@earlier_order(_dense_before_qv)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: TensorwiseScales | None = None,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention of q (batch, seqlen_q, heads, head_dim) over k and v (batch, seqlen_k, heads_k, head_dim).

    A side of `window_size` that is None is unbounded. `learnable_sink` (heads,) holds attention sinks.
    Returns (out, lse). The LSE is None unless `return_lse` is set or an input requires a gradient. It is
    (batch, heads, seqlen_q), or with `qv`, (batch, seqlen_q, heads).
    """
    _refuse(block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    return flash_attn_varlen_func(
        q, k, v, qv=qv, gather_kv_indices=gather_kv_indices, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, learnable_sink=learnable_sink, softcap=softcap, num_splits=num_splits,
        deterministic=deterministic, score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors, aux_tensors=aux_tensors, aux_scalars=aux_scalars,
        return_lse=return_lse, scales=scales, backend=backend,
    )  # fmt: skip


@earlier_order(_varlen_before_qv)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: TensorwiseScales | None = None,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`flash_attn_func` for sequences laid end to end. A side whose `cu_seqlens` is None keeps its batch axis.

    With `page_table`, k and v are pages, `seqused_k` gives the lengths, and there are no gradients.
    """
    _refuse(
        gather_kv_indices=gather_kv_indices, score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors, aux_tensors=aux_tensors or None, aux_scalars=aux_scalars or None,
    )  # fmt: skip
    if scales is not None and not isinstance(scales, TensorwiseScales):
        raise TypeError(f"scales is of type {type(scales).__name__}; it must be TensorwiseScales")
    check_tensor("v", v)
    # Latent attention without a rotary part has one tensor for keys and values, and upstream treats q as qv.
    heads_last = qv is not None or (k is v and v.shape[-1] == 512)
    descales = scales or TensorwiseScales()
    if q is None and k is None and qv is not None:
        q, k, qv, descales = qv, v, None, descales._replace(k=descales.v)
    if learnable_sink is not None:
        check_tensor("q", q)
        check_tensor("learnable_sink", learnable_sink)
        check_dtype("learnable_sink", learnable_sink, FLOATS)
        check_shape("learnable_sink", learnable_sink, heads=tuple(q.shape[-2:-1]))
    needs_lse = return_lse or any(isinstance(x, Tensor) and x.requires_grad for x in (q, k, v, qv, learnable_sink))
    options: dict[str, Any] = {
        "qv": qv, "cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q, "softmax_scale": softmax_scale,
        "causal": causal, "window_size": window_size,
        "softcap": softcap or 0.0, "num_splits": num_splits, "s_aux": learnable_sink, "backend": backend,
        "q_descale": descales.q, "k_descale": descales.k, "v_descale": descales.v,
    }  # fmt: skip
    if page_table is None:
        result = fa3.flash_attn_varlen_func(
            q, k, v, cu_seqlens_k=cu_seqlens_k, max_seqlen_k=max_seqlen_k, seqused_q=seqused_q, seqused_k=seqused_k,
            deterministic=deterministic, return_attn_probs=needs_lse, **options,
        )  # fmt: skip
    else:
        _refuse(" with page_table", cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q)
        result = fa3.flash_attn_with_kvcache(
            q, k, v, page_table=page_table, cache_seqlens=seqused_k, return_softmax_lse=needs_lse, **options
        )
    if not needs_lse:
        return result, None
    out, lse = result[:2]
    return out, lse.mT.contiguous() if heads_last else lse


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`fa3.flash_attn_combine`. Every row is merged, so the arguments that say which rows to visit are ignored."""
    out, lse = fa3.flash_attn_combine(out_partial, lse_partial, out, out_dtype)
    return out, lse if return_lse else None


BlockScales = left_out("BlockScales", "no backend reads MXFP8; use TensorwiseScales")


@torch.no_grad()
def _flash_attn_fwd(
    q: Tensor, k: Tensor, v: Tensor, *, window_size_left: int | None = None, window_size_right: int | None = None,
    out: Tensor | None = None, lse: Tensor | None = None, **options: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Takes the options of `flash_attn_varlen_func`, and fills `out` and `lse` if they are given.

    The private passes' options change order with each beta, so callers name them, and ours take them by keyword alone.
    The newest betas return two more values, but callers either unpack two or take the first two.
    """
    if lse is not None:
        options["return_lse"] = True
    new_out, new_lse = flash_attn_varlen_func(q, k, v, window_size=(window_size_left, window_size_right), **options)
    return _filled("out", out, new_out), new_lse if new_lse is None else _filled("lse", lse, new_lse)


def _spelled_out(function: Any) -> inspect.Signature:
    """Callers look for an option's name to tell whether FlashAttention-4 is new enough."""
    *own, _ = inspect.signature(function).parameters.values()
    taken = {"window_size", *(parameter.name for parameter in own)}
    options = inspect.signature(flash_attn_varlen_func).parameters.values()
    return inspect.Signature([*own, *(one.replace(kind=one.KEYWORD_ONLY) for one in options if one.name not in taken)])


vars(_flash_attn_fwd)["__signature__"] = _spelled_out(_flash_attn_fwd)


def _flash_attn_bwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, dout: Tensor, lse: Tensor,
    softmax_scale: float | None = None, causal: bool = False, softcap: float | None = 0.0, *,
    window_size_left: int | None = None, window_size_right: int | None = None, pack_gqa: bool = False,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, deterministic: bool = False,
    dq: Tensor | None = None, dk: Tensor | None = None, dv: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Returns (dq, dk, dv) for the given `out` and `lse`, and fills those of the three that are given."""
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return fa3._flash_attn_backward(
        dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k,
        dq, dk, dv, softmax_scale, causal, (left, right), softcap or 0.0, deterministic,
    )[:3]  # fmt: skip


def _filled(name: str, buffer: Tensor | None, result: Tensor) -> Tensor:
    if buffer is None:
        return result
    check_buffer(name, buffer, result.shape, result.dtype, result.device)
    return buffer.copy_(result)


def _refuse(when: str = "", **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not supported{when}; it must be None")
