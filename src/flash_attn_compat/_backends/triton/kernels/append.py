"""Appending to a KV cache in one launch. It must match `rotary.rotate`, and `encode` and `fit_scale` in `quantization`.

A program takes one token, with all its heads. A token whose row, slot or page does not exist is dropped: clamping it,
as the other kernels do when they read, would overwrite another sequence.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._core.attention.new_tokens import queries_advance
from ...._core.attention.quantization import QUANTIZED, own_scales
from ...._core.attention.request import Request
from .scores import INFINITY
from .sequences import Batch, clamp, count_tiles, extent, find_tile
from .tensors import (
    Place,
    Tokens,
    addresses,
    as_table,
    as_tokens,
    as_vector,
    entry,
    item,
    load_column,
    load_tile,
    pack,
    power_of_two,
    static,
    store_tile,
    unpack,
)

_ROUNDER = tl.constexpr(1.5 * 2**23)  # fp32 has no fractions near it, so adding it rounds to nearest even


class Source(NamedTuple):
    """Where the new keys and values lie, or the queries. The sizes are packed."""

    cu_seqlens: Any
    tokens: Any  # in a row
    tiles: Any  # of one token each
    heads: tl.constexpr
    padded: tl.constexpr  # the heads of a tile


class Target(NamedTuple):
    new: Any  # this and the next two are Tokens
    cache: Any
    scale: Any
    lowest: tl.constexpr  # this and the next are the format's range
    highest: tl.constexpr
    scale_heads: tl.constexpr  # of a token's own scale, which it sets. It is 0 if the tokens share theirs


class Rotary(NamedTuple):
    cos: Any  # two Tables
    sin: Any
    positions: Any  # packed
    firsts: Any  # each sequence's first position
    query_step: Any  # packed: 1 if each query has a position of its own, and 0 if all take the first
    angles: tl.constexpr
    interleaved: tl.constexpr


def source_of(request: Request, x: Tensor, cu_seqlens: Tensor | None) -> Source:
    tokens, heads, _ = x.shape[-3:]
    tiles = count_tiles(request, tokens, 1, cu_seqlens is not None)
    return Source(as_vector(cu_seqlens), pack(tokens), pack(tiles), static(heads), static(power_of_two(heads)))


def target_of(new: Tensor, cache: Tensor, scale: Tensor | None) -> Target:
    if scale is None:
        return Target(as_tokens(new), as_tokens(cache), None, *[static(0)] * 3)
    own, (_, *limits) = own_scales(cache, scale), QUANTIZED[cache.dtype]
    stored = cache.view(torch.uint8) if cache.dtype.is_floating_point else cache
    scales, heads = (as_tokens(scale), 0) if own is None else (as_tokens(own), own.shape[-2])
    return Target(as_tokens(new), as_tokens(stored), scales, *map(static, (*limits, heads)))


def rotary_of(request: Request) -> Rotary | None:
    new = request.new
    if new.rotary_cos is None or not new.rotary_cos.numel():
        return None
    positions, angles = new.rotary_cos.shape
    firsts = request.layout.seqused_k if new.rotary_seqlens is None else new.rotary_seqlens
    return Rotary(
        as_table(new.rotary_cos), as_table(new.rotary_sin), pack(positions), as_vector(firsts),
        pack(queries_advance(request)), static(angles), static(new.rotary_interleaved),
    )  # fmt: skip


@triton.jit
def append(
    k: Target, v: Target, new: Source, q: Tokens, rotated: Tokens, queries: Source, rotary: Rotary, lengths: tl.tensor,
    batch: Batch,
) -> None:  # fmt: skip
    """The launch grid's second axis is 0 for the new tokens and 1 for the queries."""
    if tl.program_id(1) == 0:
        if tl.program_id(0) < unpack(batch.size):
            _write_length(batch, new, lengths, tl.program_id(0))
        if tl.program_id(0) < unpack(new.tiles):
            _write_token(batch, new, k, v, rotary)
    elif rotary is not None and tl.program_id(0) < unpack(queries.tiles):
        number, step, at = _find_token(batch, queries)
        store_tile(rotated, at, _rotate(q, at, rotary, number, step * unpack(rotary.query_step)))


@triton.jit
def _write_length(batch: Batch, new: Source, lengths: tl.tensor, number: tl.tensor) -> None:
    count = extent(item, clamp, number, unpack(new.tokens), new.cu_seqlens, None, None, None, 0, False)[2]
    tl.store(lengths + number, clamp(item(batch.seqused_k, number).to(tl.int64) + count, 0, unpack(batch.capacity)))


@triton.jit
def _write_token(batch: Batch, new: Source, k: Target, v: Target, rotary: Rotary) -> None:
    number, step, at = _find_token(batch, new)
    before = item(batch.seqused_k, number).to(tl.int64)
    row, slot = number, before + step
    if batch.batch_idx is not None:
        row = item(batch.batch_idx, number)
    exists = (before >= 0) & (before < unpack(batch.capacity) - step) & (row >= 0) & (row < unpack(batch.rows_k))
    if batch.block_table is not None:
        row = tl.load(entry(batch.block_table, row, slot // batch.page_size), mask=exists & (step >= 0), other=-1)
        slot, exists = slot % batch.page_size, (row >= 0) & (row < unpack(batch.pages))
    place = Place(row, slot, at.head, at.mask & exists)
    _store(k, place, load_tile(k.new, at) if rotary is None else _rotate(k.new, at, rotary, number, step))
    _store(v, place, load_tile(v.new, at))


@triton.jit
def _find_token(batch: Batch, x: Source) -> tuple[tl.tensor, tl.tensor, Place]:
    """This program's sequence, its token's place in the sequence, and that token's heads."""
    found, step = find_tile(batch.size, x.cu_seqlens, x.tokens, tl.program_id(0), unpack(x.tiles), 1, 1)
    number, head = tl.maximum(found, 0), tl.arange(0, x.padded)
    row, start, length, _ = extent(item, clamp, number, unpack(x.tokens), x.cu_seqlens, None, None, None, 0, False)
    return number, step, Place(row, start + step, head, (head < x.heads) & (found >= 0) & (step < length))


@triton.jit
def _rotate(x: Tokens, at: Place, rotary: Rotary, number: tl.tensor, step: tl.tensor) -> tl.tensor:
    position = clamp(item(rotary.firsts, number).to(tl.int64) + step, 0, unpack(rotary.positions) - 1)
    channel = tl.arange(0, x.padded)
    turns = channel < 2 * rotary.angles
    if rotary.interleaved:
        is_first, angle, partner = channel % 2 == 0, channel // 2, channel ^ 1
    else:
        is_first, angle = channel < rotary.angles, channel % rotary.angles
        partner = tl.where(is_first, channel + rotary.angles, angle)
    cos = tl.load(entry(rotary.cos, position, angle), mask=turns).to(tl.float32)
    sin = tl.load(entry(rotary.sin, position, angle), mask=turns).to(tl.float32)
    partners = addresses(x, at)[:, None] + partner.to(tl.int64)[None, :] * x.channel_stride
    own, other = load_tile(x, at), tl.load(partners, mask=at.mask[:, None] & turns[None, :], other=0.0)
    turned = own.to(tl.float32) * cos[None, :] + other.to(tl.float32) * tl.where(is_first, -sin, sin)[None, :]
    return tl.where(turns[None, :], turned, own.to(tl.float32)).to(own.dtype)


@triton.jit
def _store(target: Target, at: Place, values: tl.tensor) -> None:
    if target.scale is None:
        store_tile(target.cache, at, values)
    else:
        exact = values.to(tl.float32)
        if target.scale_heads:
            scale = _set_scale(target, at, exact)
        elif target.scale.channels == 1:
            scale = load_column(target.scale, at)[:, None]
        else:
            scale = load_tile(target.scale, at).to(tl.float32)
        exact, scale = tl.broadcast(exact, scale)
        steps = tl.where(scale == 0, 0.0, tl.div_rn(tl.where(tl.abs(exact) == INFINITY, float("nan"), exact), scale))
        steps = tl.where(steps < target.lowest, target.lowest, tl.where(steps > target.highest, target.highest, steps))
        store_tile(target.cache, at, _encode(steps, target.cache.base.dtype.element_ty))


@triton.jit
def _set_scale(target: Target, at: Place, values: tl.tensor) -> tl.tensor:
    """Stores the token's own scales, and returns them as they were rounded."""
    largest = tl.where(values == values, tl.abs(values), INFINITY)
    if target.scale.channels == 1:
        largest = tl.max(largest, 1, keep_dims=True)
    if target.scale_heads == 1:
        largest = tl.broadcast_to(tl.max(largest, 0, keep_dims=True), largest.shape)
    scale = tl.where(largest > 0, tl.div_rn(largest, tl.full(largest.shape, target.highest, tl.float32)), 1.0)
    if target.scale.base.dtype.element_ty == tl.float16:
        scale += 2**-25
    scale = scale.to(target.scale.base.dtype.element_ty)
    store_tile(target.scale, Place(at.row, at.token, at.head, at.mask & (at.head < target.scale_heads)), scale)
    return scale.to(tl.float32)


@triton.jit
def _encode(steps: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.uint8 == DTYPE:  # fp8, from its bits, because not every GPU can convert to it
        size = tl.abs(steps)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        code = tl.where(size < 2**-6, (size * 2**9 + _ROUNDER - _ROUNDER).to(tl.int32), normal)
        stored = tl.where(size == size, code, 0x7F) | steps.to(tl.int32, bitcast=True) >> 24 & 0x80
    else:
        stored = (tl.where(steps == steps, steps, 0.0) + _ROUNDER - _ROUNDER).to(tl.int32)
        if tl.int32 == DTYPE:
            nibbles = tl.reshape(stored & 15, (steps.shape[0], steps.shape[1] // 8, 8))
            stored = tl.sum(nibbles << (4 * tl.arange(0, 8))[None, None, :], 2)
    return stored
