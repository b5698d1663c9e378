"""FlashAttention-4's functions, with the signatures of 4.0.0b43.

`pack_gqa`, `config`, `min_seqlen_k`, `seqlen_k_per_split` and the `scheduler_metadata` and `gather_bwd` arguments only
schedule work on a GPU, and are ignored. So are `block_sparse_tensors_bwd`, which repeat the forward pass's blocks.
A call with a `score_mod` or a `mask_mod` goes to the real FlashAttention-4.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import fa3
from .._core.attention.arguments import make_request
from .._core.attention.dialects import attend_dialect, layout_of, splits
from .._core.attention.outputs import fill
from .._core.checks import FLOATS, check_dtype, check_shape, check_tensor
from .._core.dispatch.buffers import check_buffer
from .._core.dispatch.fields import replaced
from .._core.dispatch.router import current_pin
from .._core.mirror import fa4_masks
from .._core.mirror.earlier_releases import earlier_order
from .._core.mirror.left_out import left_out
from .._core.real_flash_attn import import_real

__all__ = [
    "BlockScales",
    "TensorwiseScales",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
]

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
    if score_mod is not None or mask_mod is not None:
        return _call_the_real(flash_attn_func, locals())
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
    if score_mod is not None or mask_mod is not None:
        return _call_the_real(flash_attn_varlen_func, locals())
    for name, value in ("score_mod_bwd", score_mod_bwd), ("aux_tensors", aux_tensors), ("aux_scalars", aux_scalars):
        if value:
            raise TypeError(f"{name} needs a score_mod or a mask_mod, and both are None")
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
    layout = layout_of(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, None, None, page_table
    )
    request = make_request(
        q, k, v, 0.0, softmax_scale, causal, window_size, softcap, None, deterministic, learnable_sink,
        layout=layout, qv=qv, num_splits=splits(num_splits), needs_lse=needs_lse, backend=backend, dialect="fa3",
    )  # fmt: skip
    if gather_kv_indices is not None:
        request = replaced(request, **fa4_masks.gathered_keys(request, gather_kv_indices))
    if block_sparse_tensors is not None:
        request = replaced(request, **fa4_masks.listed_blocks(request, block_sparse_tensors))
    out, lse = attend_dialect(request, descales)
    if lse is None or not needs_lse:
        return out, None
    return out, lse.mT.contiguous() if heads_last else lse


def get_scheduler_metadata(
    max_seqlen_q: int, max_seqlen_k: int, nheads: int, nheads_kv: int, headdim: int, num_splits: int,
    headdim_v: int | None = None, pack_gqa: int | None = None, causal: bool = False,
    window_size_left: int | None = None, window_size_right: int | None = None, seqlen_k_new: int = 0,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None, leftpad_k: Tensor | None = None,
    seqlen_k_per_split: int | None = None, _arch: int | None = None, *, dtype: torch.dtype = torch.bfloat16,
) -> None:  # fmt: skip
    """Every backend plans its own work, so this is what `scheduler_metadata` is by default."""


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
    for name, buffer, result in ("out", out, new_out), ("lse", lse, new_lse):
        if buffer is not None and result is not None:
            check_buffer(name, buffer, result.shape, result.dtype, result.device)
    new_out = new_out if out is None else fill(out, new_out, options.get("cu_seqlens_q"), options.get("seqused_q"))
    return new_out, new_lse if lse is None or new_lse is None else fill(lse, new_lse)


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
    learnable_sink: Tensor | None = None, config: Any = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Returns (dq, dk, dv) for the given `out` and `lse`, and fills those of the three that are given.

    The sinks are part of `out` and `lse` already.
    """
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return fa3._flash_attn_backward(
        dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k,
        dq, dk, dv, softmax_scale, causal, (left, right), softcap or 0.0, deterministic,
    )[:3]  # fmt: skip


def _call_the_real(function: Any, arguments: dict[str, Any]) -> Any:
    """It gets only the arguments that differ from their defaults, since earlier betas lack some."""
    name = "score_mod" if arguments["mask_mod"] is None else "mask_mod"
    check_tensor("v", arguments["v"])
    try:
        real = import_real("flash_attn.cute.interface") if arguments["v"].is_cuda else None
    except ImportError:
        real = None
    if real is None or current_pin(arguments["backend"]) not in ("", "flash_attn"):
        raise NotImplementedError(fa4_masks.NEEDS_REAL_FA4.format(name))
    parameters = inspect.signature(function).parameters.items()
    given = {key: arguments[key] for key, x in parameters if key != "backend" and arguments[key] is not x.default}
    if (scales := given.get("scales")) is not None:
        given["scales"] = real.TensorwiseScales(*scales)
    return getattr(real, function.__name__)(**given)
