"""FlashAttention-3's functions. Signatures are spelled out, because callers inspect them."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._core.attention import dialects
from .._core.attention.arguments import BlockSize, Window, cache_layout, make_request, unpack
from .._core.attention.combine import combine
from .._core.attention.dialects import attend_dialect, layout_of, splits
from .._core.attention.outputs import fill
from .._core.attention.parts import NewTokens
from .._core.attention.passes import backward_pass
from .._core.checks import FLOATS, check_device, check_dtype, check_shape, integer
from .._core.dispatch.buffers import check_buffer
from .._core.dispatch.tensors import check_readable
from .._core.mirror.later_fa3 import later_arguments


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    backend: str | None = None,
) -> Any:
    """Attention of q (batch, seqlen_q, heads, head_dim) over k and v (batch, seqlen_k, heads_k, head_dim).

    `qv` is a second query, scored against v. The descales, (batch, heads_k), multiply an fp8 q, k or v. With
    `attention_chunk`, a query sees only the chunk of keys that holds its own position. fp8 input gives bf16 output.

    Returns the output, or (out, softmax_lse) with `return_attn_probs`.
    """
    request = make_request(
        q, k, v, 0.0, softmax_scale, causal, window_size, softcap, None, deterministic,
        s_aux, attn_mask, attn_bias, key_ranges, tree_mask, block_indices, block_mask, block_size, None, None, backend,
        qv=qv, attention_chunk=attention_chunk, num_splits=splits(num_splits), needs_lse=return_attn_probs,
    )  # fmt: skip
    out, lse = attend_dialect(request, (q_descale, k_descale, v_descale))
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` for sequences laid end to end. A side whose `cu_seqlens` is None keeps its batch axis.

    `seqused_q` and `seqused_k`, (batch,), count the tokens in use at the start of each sequence.
    """
    request = make_request(
        q, k, v, 0.0, softmax_scale, causal, window_size, softcap, None, deterministic,
        s_aux, attn_mask, attn_bias, key_ranges, tree_mask, block_indices, block_mask, block_size, None, None, backend,
        layout=layout_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k),
        qv=qv, attention_chunk=attention_chunk, num_splits=splits(num_splits), needs_lse=return_attn_probs,
    )  # fmt: skip
    out, lse = attend_dialect(request, (q_descale, k_descale, v_descale))
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    *,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` on qkv (batch, seqlen, 3, heads, head_dim) or (batch, seqlen, heads + 2 heads_k, head_dim)."""
    q, k, v = _split_heads(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        window_size=window_size, attention_chunk=attention_chunk, softcap=softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs, s_aux=s_aux, backend=backend,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    backend: str | None = None,
) -> Any:
    """Write k and v into the caches at `cache_seqlens`, in place, then attend to the caches. For inference only.

    q is packed with `cu_seqlens_q`, and k and v with `cu_seqlens_k_new`. `rotary_seqlens` gives the first new token's
    position where that is not its slot.

    Returns the output, or (out, softmax_lse, None, None) with `return_softmax_lse`: there are no split accumulators.
    """
    request = make_request(
        q, k_cache, v_cache, 0.0, softmax_scale, causal, window_size, softcap, None, False,
        s_aux, attn_mask, attn_bias, key_ranges, tree_mask, block_indices, block_mask, block_size, None, None, backend,
        layout=cache_layout(q, cache_seqlens, cache_leftpad, cache_batch_idx, page_table, cu_seqlens_q, max_seqlen_q),
        new=_new_tokens(k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved),
        qv=qv, attention_chunk=attention_chunk, num_splits=splits(num_splits), needs_lse=return_softmax_lse,
        dialect="fa3",
    )  # fmt: skip
    out, lse = attend_dialect(request, (q_descale, k_descale, v_descale))
    return (out, lse, None, None) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge attention over disjoint sets of keys into (out, lse).

    `out_partial` is (splits, batch, seqlen, heads, head_dim) and `lse_partial` is (splits, batch, seqlen, heads), with
    the heads last, unlike the LSE that attention returns. Packed sequences have no batch axis.
    """
    for name, tensor in ("out_partial", out_partial), ("lse_partial", lse_partial):
        check_readable(name, tensor)
        check_dtype(name, tensor, FLOATS)
    batch = {} if out_partial.dim() == 4 else {"batch": None}
    axes = {"splits": None, **batch, "seqlen": None, "heads": None}
    check_shape("out_partial", out_partial, **axes, head_dim=None)
    check_shape("lse_partial", lse_partial, **dict(zip(axes, out_partial.shape[:-1], strict=True)))
    check_device("lse_partial", lse_partial, out_partial.device)
    dtype = out_dtype or (out.dtype if isinstance(out, Tensor) else out_partial.dtype)
    if dtype not in FLOATS:
        raise TypeError(f"out_dtype is {dtype}; it must be {' or '.join(map(str, FLOATS))}")
    if out is not None:
        check_buffer("out", out, out_partial.shape[1:], dtype, out_partial.device)
    merged, lse = combine(out_partial, lse_partial)
    return merged.to(dtype) if out is None else fill(out, merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An int32 tensor to pass as `scheduler_metadata`. Results and speed are the same without it."""
    return dialects.scheduler_metadata(cache_seqlens)


# Private upstream, but sequence-parallel libraries import them. Like upstream's, they ignore autocast.


@later_arguments(last_required="v")
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None,
    v_new: Tensor | None,
    qv: Tensor | None,
    out: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    page_table: Tensor | None,
    kv_batch_idx: Tensor | None,
    leftpad_k: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    seqlens_rotary: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor | None, None, None]:
    """Returns (out, softmax_lse, None, None)."""
    if k_new is not None and cu_seqlens_k is not None:
        raise ValueError("k_new needs a cache with a batch or page axis; it cannot go with cu_seqlens_k")
    layout = layout_of(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k,
        leftpad_k, kv_batch_idx, page_table, k_new is not None,
    )  # fmt: skip
    request = make_request(
        q, k, v, 0.0, softmax_scale, causal, window_size, softcap, layout=layout,
        new=_new_tokens(k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, seqlens_rotary, rotary_interleaved),
        qv=qv, attention_chunk=attention_chunk, num_splits=splits(num_splits), needs_lse=True,
        dialect="fa3 private", autocast=False,
    )  # fmt: skip
    return *attend_dialect(request, (q_descale, k_descale, v_descale), out), None, None


@later_arguments(last_required="softmax_lse", returns=itemgetter(3))
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    sequed_q: Tensor | None,  # upstream's spelling
    sequed_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> tuple[Tensor, ...]:
    """Fills dq, dk and dv from the given `out` and `softmax_lse`. Returns (dq, dk, dv, softmax_d)."""
    request = make_request(
        q, k, v, 0.0, softmax_scale, causal, window_size, softcap, deterministic=deterministic, autocast=False,
        layout=layout_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, sequed_q, sequed_k),
    )  # fmt: skip
    gradients, softmax_d = backward_pass(request, dout, out, softmax_lse, (dq, dk, dv))
    return *gradients, softmax_d


def _new_tokens(k: Any, v: Any, cu_seqlens: Any, cos: Any, sin: Any, positions: Any, interleaved: bool) -> NewTokens:
    # Callers pass positions whether or not there is a table to look them up in.
    return NewTokens(k, v, cu_seqlens, cos, sin, None if cos is None else positions, bool(interleaved))


def _split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    check_readable("qkv", qkv)
    if qkv.dim() != 4:
        parts = unpack("qkv", qkv, ("batch", "seqlen"))
        if num_heads_q is not None and num_heads_q != qkv.shape[3]:
            raise ValueError(f"num_heads_q is {num_heads_q}; with 5 axes it must be qkv's {qkv.shape[3]} heads")
        return parts
    total, heads = qkv.shape[2], 0 if num_heads_q is None else integer("num_heads_q", num_heads_q)
    if not 0 < heads < total or (total - heads) % 2:
        raise ValueError(f"num_heads_q is {num_heads_q}; it must leave k and v equal shares of qkv's {total} heads")
    return qkv.split([heads, (total - heads) // 2, (total - heads) // 2], dim=2)
