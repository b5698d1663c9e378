"""Tables that tell the kernels what to visit. They are built on the device, with no read on the host.

Both sparse forms become one: every block of queries has a list of key blocks for each *chooser*, the heads that
share a choice. `block_indices` is the case of one query a block. Dense, varlen and cached calls become one too:
tokens and key slots are numbered along the flattened leading axes of q and k.

Index values cannot be checked without a host read, so they are clamped, and no kernel reads or writes out of bounds.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.attention.masking import visible_keys
from ...core.attention.request import AnyCall, Request
from ...core.attention.sequences import locate_tokens
from ..common.layouts import is_dense
from .lists import index_lists, mask_lists, prepared, reader_lists

ONE_PAGE = 2**30  # the page size of keys that are not paged


class Grain(NamedTuple):
    """How the kernels cut a call up."""

    span: int  # queries per block
    block_k: int  # keys per block, never across two pages
    pack: int  # heads that share their keys and their choice of blocks


class Extents(NamedTuple):
    """(batch,) each."""

    starts: Tensor
    lengths: Tensor


class Blocks(NamedTuple):
    """(blocks,) each. Their number is an upper bound, so the last may be empty."""

    sequence: Tensor
    position: Tensor  # of the first token, in its sequence
    start: Tensor  # of the first token, in the flattened tensor
    size: Tensor


def grain_of(facts: AnyCall) -> Grain:
    if facts.block_mask is not None:
        choosers = facts.block_mask.shape[1]
    else:
        assert facts.block_indices is not None
        choosers = facts.block_indices.shape[-2]
    pack = facts.heads // max(facts.heads_k, choosers)
    return Grain(max(facts.block_q, 1), math.gcd(facts.block_k, facts.page_size), pack)


class QueryTables(NamedTuple):
    blocks: Tensor  # (blocks, 5): the first token, the queries, the diagonal, the end of the keys, the sequence
    ranges: Tensor  # (blocks, choosers, 2) in `chosen`
    chosen: Tensor  # key blocks, counted from the sequence's first key
    pages: Tensor  # (batch, pages): the first slot of each


class KeyTables(NamedTuple):
    blocks: Tensor  # (blocks, 5): the first slot, the keys, the position, the end of the queries, the readers' origin
    ranges: Tensor  # (blocks, choosers, 2) in `readers`
    readers: Tensor  # query blocks that chose the key block, counted from that origin. Those of one range ascend


class Schedule:
    def __init__(self, request: Request) -> None:
        self.request, self.grain = request, grain_of(request)
        self.choice: Any = request.block_indices if request.block_mask is None else request.block_mask
        self.exact = self.choice in prepared
        self.store = prepared.get(self.choice, {})

    def for_queries(self) -> QueryTables:
        tables: QueryTables = self._tables(self._for_queries)
        return tables

    def for_keys(self) -> KeyTables:
        tables: KeyTables = self._tables(self._for_keys)
        return tables

    def _tables(self, make: Callable[[], Any]) -> Any:
        """Offsets and lengths may be refilled between calls, so only a dense call's tables are kept whole."""
        call = self.request
        if not is_dense(call):
            return make()
        shape = call.q.shape[:2], call.k.shape[1], call.window_left, call.window_right, self.grain
        return self._stored((make.__name__, shape), make)

    def _stored(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.store:
            self.store[key] = make()
        return self.store[key]

    @cached_property
    def _queries_and_keys(self) -> tuple[Extents, Extents]:
        request = self.request
        return _extents(request, request.q.shape[-3], request.cu_seqlens_q, request.seqused_q), _key_extents(request)

    def _for_queries(self) -> QueryTables:
        request, (span, block_k, _), mask = self.request, self.grain, self.request.block_mask
        queries, keys = self._queries_and_keys
        sequence, position, start, size = _cut(queries, span, request.q, request.cu_seqlens_q is not None)
        seqlen_k = keys.lengths[sequence]
        diagonal = position + seqlen_k - queries.lengths[sequence]
        first, _ = visible_keys(request, diagonal, seqlen_k)
        _, end = visible_keys(request, diagonal + size - 1, seqlen_k)
        visits = (size > 0) & (first < end)

        pieces = request.block_k // block_k
        if mask is None:
            lists = self._stored(("chosen", pieces), lambda: index_lists(self.choice).subdivided(pieces))
            own = self._for_each_chooser(start)
        else:
            lists = self._stored(("chosen", pieces), lambda: mask_lists(mask, self.exact).subdivided(pieces))
            row = position // span
            visits &= row < mask.shape[2]  # an overestimated length may exceed the mask
            own = self._for_each_chooser(sequence % len(mask)) * mask.shape[2] + row[:, None]
        ranges = lists.ranges(own, first // block_k, (end + block_k - 1) // block_k * visits)
        return QueryTables(_table(start, size, diagonal, end, sequence), ranges, lists.items, _pages(request, keys))

    def _for_keys(self) -> KeyTables:
        request, (span, block_k, _), mask = self.request, self.grain, self.request.block_mask
        queries, keys = self._queries_and_keys
        sequence, position, start, size = _cut(keys, block_k, request.k, request.cu_seqlens_k is not None)
        origin, seqlen_q = queries.starts[sequence], queries.lengths[sequence]
        # The queries that can see the block.
        own_query = position + seqlen_q - keys.lengths[sequence]
        low, high = torch.zeros_like(seqlen_q), seqlen_q
        if request.window_right >= 0:
            low = (own_query - request.window_right).clamp(min=0)
        if request.window_left >= 0:
            high = high.minimum(own_query + size + request.window_left)

        column, end = position // block_k, origin + seqlen_q
        if mask is None:
            lists = self._stored("readers", lambda: reader_lists(self.choice))
            ranges = lists.ranges(self._for_each_chooser(column), origin + low, origin + high)
            origin = torch.zeros_like(origin)
        else:
            lists = self._stored("readers", lambda: mask_lists(mask.mT, self.exact))
            own = self._for_each_chooser(sequence % len(mask)) * mask.shape[3] + column[:, None]
            ranges = lists.ranges(own, low // span, (high + span - 1) // span * (column < mask.shape[3]))
        return KeyTables(_table(start, size, position, end, origin), ranges, lists.items)

    def _for_each_chooser(self, numbers: Tensor) -> Tensor:
        choosers = self.choice.shape[-2 if self.request.block_mask is None else 1]
        return numbers.long()[:, None] * choosers + _arange(self.request, choosers)


def _pages(request: Request, keys: Extents) -> Tensor:
    if request.block_table is None:
        return keys.starts[:, None].contiguous()
    table = request.block_table.index_select(0, _cache_rows(request))
    return table.clamp(0, len(request.k) - 1).int() * request.page_size


def _extents(request: Request, room: int, cu_seqlens: Tensor | None, seqused: Tensor | None) -> Extents:
    if cu_seqlens is None:
        starts = _arange(request, request.batch) * room
        lengths = torch.full_like(starts, room)
    else:
        offsets = cu_seqlens.clamp(0, room).int().cummax(0).values
        starts, lengths = offsets[:-1], offsets.diff()
    return Extents(starts, lengths if seqused is None else lengths.minimum(seqused.clamp(0, room).int()))


def _key_extents(request: Request) -> Extents:
    """With pages, only the lengths have a meaning."""
    room, offsets, seqused = request.capacity, request.cu_seqlens_k, request.seqused_k
    if request.block_table is not None:
        if offsets is not None:
            seqused = offsets.diff() if seqused is None else seqused.minimum(offsets.diff())
        return _extents(request, room, None, seqused)
    starts, lengths = _extents(request, room, offsets, seqused)
    if request.cache_batch_idx is not None:
        starts = _cache_rows(request) * room
    if request.cache_leftpad is not None:
        pads = lengths.minimum(request.cache_leftpad.clamp(0, room).int())
        starts, lengths = starts + pads, lengths - pads
    return Extents(starts, lengths)


def _cache_rows(request: Request) -> Tensor:
    if request.cache_batch_idx is None:
        return _arange(request, request.batch)
    rows = len(request.k if request.block_table is None else request.block_table)
    return request.cache_batch_idx.clamp(0, rows - 1).int()


def _cut(extents: Extents, size: int, tokens: Tensor, packed: bool) -> Blocks:
    """Cut every sequence into blocks."""
    batch, room = len(extents.starts), tokens.shape[-3]
    bound = min(room, room // size + batch) if packed else batch * -(-room // size)
    offsets = torch.nn.functional.pad(((extents.lengths + size - 1) // size).cumsum(0, dtype=torch.int32), (1, 0))
    sequence, block = locate_tokens(offsets, bound)
    lengths = extents.lengths[sequence]
    position = lengths.minimum(block.long() * size).int()
    return Blocks(sequence, position, extents.starts[sequence] + position, (lengths - position).clamp(max=size))


def _arange(request: Request, count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=request.q.device)


def _table(*columns: Tensor) -> Tensor:
    return torch.stack([column.int() for column in columns], dim=-1)
