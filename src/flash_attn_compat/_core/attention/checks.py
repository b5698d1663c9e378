"""Checks that need shapes, dtypes and options only. Index values are checked in sequences.py.

`check` runs once for each form of call, so it must not read a length. The checks in LENGTHS see each new length.
"""

from functools import partial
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
from ..dispatch.fields import flat
from ..dispatch.forms import Lengths
from . import mask_checks, new_tokens
from .quantization import QUANTIZED, unpacked_shape
from .request import AnyCall, Facts, query_axes

MAX_FACTOR = 1e18  # so that softmax_scale / softcap fits fp32
_LOWEST = {"window_left": -1, "window_right": -1, "attention_chunk": 0, "block_q": 0, "block_k": 0, "num_splits": 0}


def check(facts: Facts) -> None:
    _check_layout(facts)
    _check_heads(facts)
    _check_storage(facts, "k", facts.storage.k_scale)
    _check_storage(facts, "v", facts.storage.v_scale)
    _check_per_sequence(facts)
    _check_options(facts)
    mask_checks.check(facts)
    if facts.new.k_new is not None:
        new_tokens.check(facts)


def _check_layout(facts: Facts) -> None:
    q, k, layout = facts.q, facts.k, facts.layout
    name_k, name_table = facts.label("k"), facts.label("block_table")
    heads = {"heads": None, "head_dim": None}
    if layout.cu_seqlens_q is None:
        check_shape("q", q, batch=None, seqlen=None, **heads)
    else:
        check_shape("q", q, total_q=None, **heads)
        check_dtype("cu_seqlens_q", layout.cu_seqlens_q, INDICES)
        check_offsets_shape("cu_seqlens_q", layout.cu_seqlens_q)
    if layout.cu_seqlens_k is not None:
        check_dtype("cu_seqlens_k", layout.cu_seqlens_k, INDICES)
        check_shape("cu_seqlens_k", layout.cu_seqlens_k, **{"batch + 1": facts.batch + 1})

    # A cache may have more rows than the batch. Sequences take its first rows, unless cache_batch_idx says otherwise.
    rows = None if layout.from_cache or layout.cache_batch_idx is not None else facts.batch
    if layout.block_table is not None:
        check_shape(name_k, k, pages=None, page_size=None, **heads)
        check_dtype(name_table, layout.block_table, INDICES)
        check_shape(name_table, layout.block_table, batch=None, pages_per_sequence=None)
        check_range(f"the page size of {name_k}", facts.page_size, 1, MAX_SEQLEN)
        _check_rows(facts, name_table, layout.block_table.shape[0])
    elif layout.cu_seqlens_k is None:
        check_shape(name_k, k, batch=rows, seqlen=None, **heads)
        _check_rows(facts, name_k, k.shape[0])
    else:
        check_shape(name_k, k, total_k=None, **heads)
        if layout.cache_batch_idx is not None:
            raise ValueError(
                f"{facts.label('cache_batch_idx')} needs a cache with a batch axis; it cannot go with cu_seqlens_k"
            )
    _check_values_match_keys(facts)
    check_range("the batch size of q", facts.batch, 0, MAX_SEQUENCES)


def _check_values_match_keys(call: AnyCall) -> None:
    if call.v.shape[:-1] != call.k.shape[:-1]:
        raise ValueError(
            f"{call.label('v')} has shape {tuple(call.v.shape)}; "
            f"all but its head_dim must match the shape of {call.label('k')}, {tuple(call.k.shape)}"
        )


def _check_rows(facts: Facts, name: str, rows: int) -> None:
    if facts.layout.cache_batch_idx is None and rows < facts.batch:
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
        if (tensor := getattr(facts.layout, field)) is not None:
            check_dtype(facts.label(field), tensor, INDICES)
            check_shape(facts.label(field), tensor, batch=facts.batch)
    for field in ("qk_descale", "v_descale"):
        if (tensor := getattr(facts.storage, field)) is not None:
            check_dtype(field, tensor, FLOATS)
            check_shape(field, tensor, batch=facts.batch, heads_k=facts.heads_k)
            if facts.qv is not None:
                raise ValueError(f"{facts.label('qv')} cannot go with q_descale, k_descale or v_descale")
    if (slopes := facts.scores.alibi_slopes) is not None:
        check_dtype("alibi_slopes", slopes, FLOATS)
        batch = {"batch": (facts.batch, 1)} if len(slopes.shape) > 1 else {}
        check_shape("alibi_slopes", slopes, **batch, heads=facts.heads)
    if (sinks := facts.scores.s_aux) is not None:
        check_dtype("s_aux", sinks, FLOATS)
        check_shape("s_aux", sinks, heads=facts.heads)


def _check_options(facts: Facts) -> None:
    scores, values = facts.scores, flat(facts)
    if not abs(scores.softmax_scale) <= MAX_FACTOR:
        raise ValueError(f"softmax_scale is {scores.softmax_scale}; it must be from {-MAX_FACTOR} to {MAX_FACTOR}")
    if scores.softcap and not 1 / MAX_FACTOR <= scores.softcap <= MAX_FACTOR:
        raise ValueError(f"softcap is {scores.softcap}; it must be 0, or from {1 / MAX_FACTOR} to {MAX_FACTOR}")
    if not 0 <= scores.dropout_p < 1:
        raise ValueError(f"dropout_p is {scores.dropout_p}; it must be at least 0 and less than 1")
    for field, lowest in _LOWEST.items():
        check_range(field, values[field], lowest, MAX_SEQLEN)
    if scores.dropout_p > 0 and scores.seed is None:
        raise ValueError("rng_state is None; with dropout it must be the one that the forward pass returned")
    if scores.seed is not None:
        check_dtype("rng_state", scores.seed, (torch.int64,))
        check_shape("rng_state", scores.seed, words=2)


def _check_tokens(call: AnyCall) -> None:
    queries, slots, layout = call.q.shape[-3], call.k.shape[-3], call.layout
    if call.v.shape[-3] != slots:
        _check_values_match_keys(call)
    if layout.block_table is not None:
        slots *= layout.block_table.shape[1]
    check_range("the length of q", queries, 0, MAX_SEQLEN)
    check_range(f"the length of {call.label('k')}", slots, 0, MAX_SEQLEN)
    check_range("max_seqlen_q", layout.max_seqlen_q, -1, MAX_SEQLEN)
    check_range("max_seqlen_k", layout.max_seqlen_k, -1, MAX_SEQLEN)


def _check_qv(call: AnyCall) -> None:
    check_shape(call.label("qv"), call.qv, **query_axes(call), heads=call.heads, head_dim_v=call.head_dim_v)


def _check_scale(field: str, call: AnyCall) -> None:
    scale = getattr(call.storage, field)
    if len(scale.shape) > 2 and scale.shape[-3] not in (1, call.k.shape[-3]):
        check_scale(field, scale, unpacked_shape(getattr(call, field[0])))


_TOKENS, _PAIRS = slice(-3, -2), slice(-2, None)
LENGTHS = {
    **dict.fromkeys(("q", "k", "v"), Lengths(_TOKENS, _check_tokens)),
    "qv": Lengths(_TOKENS, _check_qv),
    "block_table": Lengths(slice(-1, None)),
    **{field: Lengths(_TOKENS, partial(_check_scale, field)) for field in ("k_scale", "v_scale")},
    "attn_mask": Lengths(_PAIRS, mask_checks.check_attn_mask),
    "attn_bias": Lengths(_PAIRS, mask_checks.check_attn_bias),
    "key_ranges": Lengths(slice(-2, -1), mask_checks.check_key_ranges),
    "tree_mask": Lengths(_PAIRS, mask_checks.check_tree_mask),
    "block_indices": Lengths(_TOKENS, mask_checks.check_block_indices),
    "block_mask": Lengths(_PAIRS, mask_checks.check_block_mask),
    **dict.fromkeys(("k_new", "v_new"), Lengths(_TOKENS, new_tokens.check_count)),
    **dict.fromkeys(("rotary_cos", "rotary_sin"), Lengths(slice(-2, -1), new_tokens.check_positions)),
}
