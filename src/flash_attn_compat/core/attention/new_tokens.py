"""The tokens that a call appends to a KV cache, and their checks."""

from operator import add, sub
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import FLOATS, INDICES, check_device, check_dtype, check_shape, check_tensor
from .request import Facts, Request
from .sequences import Sequences, in_range, read_offsets, sequences


class NewTokens(NamedTuple):
    k_new: Tensor  # (B, new, Hk, D), or (total_new, Hk, D) with cu_seqlens_k_new
    v_new: Tensor
    cu_seqlens_k_new: Tensor | None = None
    rotary_cos: Tensor | None = None  # (positions, rotary_dim / 2)
    rotary_sin: Tensor | None = None
    rotary_seqlens: Tensor | None = None  # (B,) the first new position; by default the first new slot
    rotary_interleaved: bool = True


NEW_TENSOR_COUNT = NewTokens._fields.index("rotary_interleaved")
_LABELS = {"k_new": "k", "v_new": "v"}


def check_types(new: NewTokens) -> None:
    check_tensor("k", new.k_new)
    check_tensor("v", new.v_new)
    for index in range(2, NEW_TENSOR_COUNT):
        if new[index] is not None:
            check_tensor(NewTokens._fields[index], new[index])


def check_facts(request: Facts, new: NewTokens) -> None:
    """The static checks of the new tokens, for a request that has passed its own."""
    for field, value in zip(new._fields[:-1], new, strict=False):
        if value is not None:
            check_device(_LABELS.get(field, field), value, request.q.device)
    tokens: dict[str, int | None] = {"batch": request.batch, "seqlen_new": None}
    if new.cu_seqlens_k_new is not None:
        tokens = {"total_new": None}
        check_dtype("cu_seqlens_k_new", new.cu_seqlens_k_new, INDICES)
        check_shape("cu_seqlens_k_new", new.cu_seqlens_k_new, **{"batch + 1": request.batch + 1})
    check_shape("k", new.k_new, **tokens, heads_k=request.heads_k, head_dim=request.head_dim)
    tokens = dict(zip(tokens, new.k_new.shape, strict=False))
    check_shape("v", new.v_new, **tokens, heads_k=request.heads_k, head_dim=request.head_dim_v)
    check_dtype("k", new.k_new, (request.q.dtype,))
    check_dtype("v", new.v_new, (request.q.dtype,))
    if new.rotary_cos is None and new.rotary_sin is None and new.rotary_seqlens is None:
        return
    if new.rotary_cos is None or new.rotary_sin is None:
        raise ValueError("rotary_cos and rotary_sin are both needed for rotary embedding")
    check_dtype("rotary_cos", new.rotary_cos, FLOATS)
    check_dtype("rotary_sin", new.rotary_sin, FLOATS)
    check_shape("rotary_cos", new.rotary_cos, positions=None, angles=None)
    positions, angles = new.rotary_cos.shape
    check_shape("rotary_sin", new.rotary_sin, positions=positions, angles=angles)
    if 2 * angles > request.head_dim:
        raise ValueError(f"rotary_cos turns {2 * angles} channels; it must not exceed head_dim, {request.head_dim}")
    if new.rotary_seqlens is not None:
        check_dtype("rotary_seqlens", new.rotary_seqlens, INDICES)
        check_shape("rotary_seqlens", new.rotary_seqlens, batch=request.batch)


def check_writable(request: Request) -> None:
    k, v = request.k, request.v
    frozen = (k.is_inference() or v.is_inference()) and not torch.is_inference_mode_enabled()
    if k.is_contiguous() and v.is_contiguous() and not frozen:
        return
    for name, cache in ("k_cache", k), ("v_cache", v):
        strides = cache.stride()
        if 0 in strides and any(stride == 0 and size > 1 for size, stride in zip(cache.shape, strides, strict=True)):
            raise ValueError(f"{name} is an expanded view; appending needs memory for every slot")
        if frozen and cache.is_inference():
            raise ValueError(f"{name} was made in inference mode; appending to it needs that mode too")


def check_values(request: Request, new: NewTokens) -> Sequences:
    """Returns the sequences as they will be after the append."""
    assert request.seqused_k is not None
    capacity = request.capacity
    before = in_range("cache_seqlens", request.seqused_k.tolist(), [capacity] * request.batch, "the capacity")
    if new.cu_seqlens_k_new is None:
        added = [new.k_new.shape[1]] * len(before)
    else:
        offsets = read_offsets("cu_seqlens_k_new", new.cu_seqlens_k_new, len(new.k_new))
        added = list(map(sub, offsets[1:], offsets))
    for index, (length, count) in enumerate(zip(before, added, strict=True)):
        if length + count > capacity:
            raise ValueError(
                f"cache_seqlens[{index}] = {length}, and k adds {count}; the sum must not exceed "
                f"the capacity of {'k_cache' if request.block_table is None else 'block_table'}, {capacity}"
            )
    if request.cache_leftpad is not None:
        in_range("cache_leftpad", request.cache_leftpad.tolist(), before, "the slots in use")
    found = sequences(request, seqused_k=tuple(map(add, before, added)))
    if new.rotary_cos is not None:
        rows, advance = len(new.rotary_cos), queries_advance(request)
        if new.rotary_seqlens is not None:
            before = in_range(
                "rotary_seqlens", new.rotary_seqlens.tolist(), [rows] * request.batch, "the table's length"
            )
        for index, (first, count, sequence) in enumerate(zip(before, added, found, strict=True)):
            needed = first + max(count, sequence.seqlen_q if advance else min(sequence.seqlen_q, 1))
            if needed > rows:
                raise ValueError(f"rotary_cos has {rows} positions; sequence {index} needs {needed}")
    return found


def queries_advance(request: Request) -> bool:
    """As upstream: without a mask, all queries take the first new position. A window past the capacity is none."""
    sides = request.window_left, request.window_right
    return request.attention_chunk > 0 or any(0 <= side < request.capacity for side in sides)
