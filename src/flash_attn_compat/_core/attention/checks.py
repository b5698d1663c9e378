"""Checks that need shapes, dtypes and options only. Index values are checked in sequences.py."""

from typing import Any

import torch

from ..checks import (
    FLOATS,
    INDICES,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_SEQLEN,
    MAX_SEQUENCES,
    check_dtype,
    check_offsets_shape,
    check_range,
    check_scale,
    check_shape,
)
from .quantization import QUANTIZED, unpacked_shape
from .request import AnyCall, Facts

MAX_FACTOR = 1e18  # so that softmax_scale / softcap fits fp32
_LOWEST = {
    **dict.fromkeys(("window_left", "window_right", "max_seqlen_q", "max_seqlen_k"), -1),
    **dict.fromkeys(("attention_chunk", "block_q", "block_k", "num_splits"), 0),
}


def check(facts: Facts) -> None:
    _check_layout(facts)
    _check_heads(facts)
    _check_storage(facts, "k", facts.k_scale)
    _check_storage(facts, "v", facts.v_scale)
    _check_per_sequence(facts)
    _check_options(facts)
    _check_sparsity(facts)


def _check_layout(facts: Facts) -> None:
    q, k, v = facts[:3]
    name_k, name_table = facts.label("k"), facts.label("block_table")
    heads = {"heads": None, "head_dim": None}
    if facts.cu_seqlens_q is None:
        check_shape("q", q, batch=None, seqlen=None, **heads)
    else:
        check_shape("q", q, total_q=None, **heads)
        check_dtype("cu_seqlens_q", facts.cu_seqlens_q, INDICES)
        check_offsets_shape("cu_seqlens_q", facts.cu_seqlens_q)
    if facts.cu_seqlens_k is not None:
        check_dtype("cu_seqlens_k", facts.cu_seqlens_k, INDICES)
        check_shape("cu_seqlens_k", facts.cu_seqlens_k, **{"batch + 1": facts.batch + 1})

    # A cache may have more rows than the batch. Sequences take its first rows, unless cache_batch_idx says otherwise.
    rows = None if facts.from_cache or facts.cache_batch_idx is not None else facts.batch
    if facts.block_table is not None:
        check_shape(name_k, k, pages=None, page_size=None, **heads)
        check_dtype(name_table, facts.block_table, INDICES)
        check_shape(name_table, facts.block_table, batch=None, pages_per_sequence=None)
        check_range(f"the page size of {name_k}", facts.page_size, 1, MAX_SEQLEN)
        _check_rows(facts, name_table, facts.block_table.shape[0])
    elif facts.cu_seqlens_k is None:
        check_shape(name_k, k, batch=rows, seqlen=None, **heads)
        _check_rows(facts, name_k, k.shape[0])
    else:
        check_shape(name_k, k, total_k=None, **heads)
        if facts.cache_batch_idx is not None:
            raise ValueError(
                f"{facts.label('cache_batch_idx')} needs a cache with a batch axis; it cannot go with cu_seqlens_k"
            )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{facts.label('v')} has shape {tuple(v.shape)}; "
            f"all but its head_dim must match the shape of {name_k}, {tuple(k.shape)}"
        )
    check_range("the batch size of q", facts.batch, 0, MAX_SEQUENCES)
    check_range("the length of q", q.shape[-3], 0, MAX_SEQLEN)
    check_range(f"the length of {name_k}", facts.capacity, 0, MAX_SEQLEN)


def _check_rows(facts: Facts, name: str, rows: int) -> None:
    if facts.cache_batch_idx is None and rows < facts.batch:
        raise ValueError(f"{name} has {rows} rows; it needs one for each of the {facts.batch} sequences")


def _check_heads(facts: Facts) -> None:
    name_k = facts.label("k")
    check_dtype("q", facts.q, FLOATS)
    check_range("the number of heads of q", facts.heads, 1, MAX_HEADS)
    check_range("the head_dim of q", facts.head_dim, 1, MAX_HEAD_DIM)
    check_range(f"the head_dim of {facts.label('v')}", facts.head_dim_v, 1, MAX_HEAD_DIM)
    if facts.heads_k == 0 or facts.heads % facts.heads_k:
        raise ValueError(f"{name_k} has {facts.heads_k} heads; that must divide the {facts.heads} heads of q")
    if (head_dim := unpacked_shape(facts.k)[-1]) != facts.head_dim:
        packed = " (int32 holds eight int4 values a word)" if facts.k.dtype == torch.int32 else ""
        raise ValueError(f"{name_k} has head_dim {head_dim}{packed}; it must equal that of q, {facts.head_dim}")
    if facts.qv is not None:
        check_dtype(facts.label("qv"), facts.qv, (facts.q.dtype,))
        check_shape(facts.label("qv"), facts.qv, **query_axes(facts), heads=facts.heads, head_dim_v=facts.head_dim_v)


def query_axes(facts: AnyCall) -> dict[str, int]:
    shape = facts.q.shape
    return {"batch": shape[0], "seqlen_q": shape[1]} if facts.cu_seqlens_q is None else {"total_q": shape[0]}


def _check_storage(facts: Facts, field: str, scale: Any) -> None:
    name, stored = facts.label(field), getattr(facts, field)
    if stored.dtype in QUANTIZED:
        if scale is None:
            raise ValueError(f"{name} has the quantised dtype {stored.dtype}, so {field}_scale is needed")
        check_scale(f"{field}_scale", scale, unpacked_shape(stored))
    elif stored.dtype != facts.q.dtype:
        raise TypeError(f"{name} has dtype {stored.dtype}; it must be q's dtype, {facts.q.dtype}, or a quantised one")
    elif scale is not None:
        raise ValueError(f"{field}_scale needs an int8, fp8 or packed int4 {name}, which has dtype {stored.dtype}")


def _check_per_sequence(facts: Facts) -> None:
    for field in ("seqused_q", "seqused_k", "cache_leftpad", "cache_batch_idx"):
        if (tensor := getattr(facts, field)) is not None:
            check_dtype(facts.label(field), tensor, INDICES)
            check_shape(facts.label(field), tensor, batch=facts.batch)
    for field in ("qk_descale", "v_descale"):
        if (tensor := getattr(facts, field)) is not None:
            check_dtype(field, tensor, FLOATS)
            check_shape(field, tensor, batch=facts.batch, heads_k=facts.heads_k)
    if facts.alibi_slopes is not None:
        check_dtype("alibi_slopes", facts.alibi_slopes, FLOATS)
        batch = {"batch": (facts.batch, 1)} if len(facts.alibi_slopes.shape) > 1 else {}
        check_shape("alibi_slopes", facts.alibi_slopes, **batch, heads=facts.heads)
    if facts.s_aux is not None:
        check_dtype("s_aux", facts.s_aux, FLOATS)
        check_shape("s_aux", facts.s_aux, heads=facts.heads)


def _check_options(facts: Facts) -> None:
    if not abs(facts.softmax_scale) <= MAX_FACTOR:
        raise ValueError(f"softmax_scale is {facts.softmax_scale}; it must be from {-MAX_FACTOR} to {MAX_FACTOR}")
    if facts.softcap and not 1 / MAX_FACTOR <= facts.softcap <= MAX_FACTOR:
        raise ValueError(f"softcap is {facts.softcap}; it must be 0, or from {1 / MAX_FACTOR} to {MAX_FACTOR}")
    if not 0 <= facts.dropout_p < 1:
        raise ValueError(f"dropout_p is {facts.dropout_p}; it must be at least 0 and less than 1")
    for field, lowest in _LOWEST.items():
        check_range(field, getattr(facts, field), lowest, MAX_SEQLEN)
    if facts.dropout_p > 0 and facts.seed is None:
        raise ValueError("rng_state is None; with dropout it must be the one that the forward pass returned")
    if facts.seed is not None:
        check_dtype("rng_state", facts.seed, (torch.int64,))
        check_shape("rng_state", facts.seed, words=2)
    if facts.qv is not None and (facts.qk_descale is not None or facts.v_descale is not None):
        raise ValueError(f"{facts.label('qv')} cannot go with q_descale, k_descale or v_descale")


def _check_sparsity(facts: Facts) -> None:
    indices, mask = facts.block_indices, facts.block_mask
    if indices is None and mask is None:
        if facts.block_k:
            raise ValueError("block_size needs block_indices or block_mask, and both are None")
        return
    if indices is not None and mask is not None:
        raise ValueError("block_indices and block_mask were both given; pass only one")
    if not facts.block_k or (mask is not None and not facts.block_q):
        raise ValueError(f"block_size is None; it is needed with {'block_indices' if mask is None else 'block_mask'}")
    if indices is not None:
        check_dtype("block_indices", indices, INDICES)
        check_shape("block_indices", indices, **query_axes(facts), heads_k=(facts.heads_k, 1), topk=None)
        return
    assert mask is not None
    check_dtype("block_mask", mask, (torch.bool, torch.int8, torch.uint8))
    q_blocks = -(-max(facts.seqlen_q, facts.max_seqlen_q) // facts.block_q)
    k_blocks = -(-max(facts.seqlen_k, facts.max_seqlen_k) // facts.block_k)
    if len(mask.shape) == 4:
        # Where the bound on a length may be an overestimate, a smaller mask can do. sequences.py checks that it does.
        if facts.cu_seqlens_q is not None or facts.seqused_q is not None:
            q_blocks = min(q_blocks, mask.shape[2])
        if facts.cu_seqlens_k is not None or facts.seqused_k is not None:
            k_blocks = min(k_blocks, mask.shape[3])
    heads = (facts.heads, facts.heads_k, 1)
    check_shape("block_mask", mask, batch=(facts.batch, 1), heads=heads, q_blocks=q_blocks, k_blocks=k_blocks)
