"""Tables that tell the kernels what to visit. They are built on the device, with no read on the host.

Both sparse forms become one: every block of queries has a list of key blocks for each *chooser*, the heads that
share a choice. `block_indices` is the case of one query a block. Dense, varlen and cached calls become one too:
tokens and key slots are numbered along the flattened leading axes of q and k.

Index values cannot be checked without a host read, so they are clamped, and no kernel reads or writes out of bounds.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.attention.masking import visible_keys
from ...core.attention.request import AnyCall, Request
from ...core.attention.sequences import locate_tokens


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


class Schedule:
    def __init__(self, request: Request) -> None:
        self.request, self.grain = request, grain_of(request)
        self.queries = _extents(request, request.q.shape[-3], request.cu_seqlens_q, request.seqused_q)
        self.keys = _key_extents(request)
        self.q_blocks, _ = _cut(self.queries, self.grain.span, request.q, request.cu_seqlens_q is not None)
        sequence, position, _, size = self.q_blocks
        seqlen_k = self.keys.lengths[sequence]
        self.diagonal = position + seqlen_k - self.queries.lengths[sequence]
        first, _ = visible_keys(request, self.diagonal, seqlen_k)
        _, self.end = visible_keys(request, self.diagonal + size - 1, seqlen_k)

        chosen, kept = self._candidates()
        block_k = self.grain.block_k
        lowest, beyond = first // block_k, (self.end + block_k - 1) // block_k * ((size > 0) & (first < self.end))
        kept = kept & (chosen >= lowest[:, None, None]) & (chosen < beyond[:, None, None])
        # (blocks, choosers, width): the key blocks to visit come first, in rising order.
        self.chosen = chosen.where(kept, request.capacity // block_k + 1).sort().values
        self.counts = kept.sum(-1, dtype=torch.int32)

    def for_queries(self) -> tuple[Tensor, Tensor, Tensor]:
        """Blocks (first token, queries, diagonal, end of the keys, sequence), Chosen (position, slot) and Counts."""
        request, (sequence, _, start, size) = self.request, self.q_blocks
        position = self.chosen * self.grain.block_k
        if request.block_table is None:
            slot = position + self.keys.starts[sequence, None, None]
        else:
            column = (position // request.page_size).clamp(max=request.block_table.shape[1] - 1)
            page = request.block_table[_cache_rows(request)[sequence, None, None], column]
            slot = page.clamp(0, len(request.k) - 1) * request.page_size + position % request.page_size
        return _table(start, size, self.diagonal, self.end, sequence), _table(position, slot), self.counts

    def for_keys(self) -> tuple[Tensor, Tensor, Tensor]:
        """Blocks (first slot, keys, position, end of the queries), and for each chooser its Ranges of Readers.

        A reader is the first token of a query block that chose the key block. Those of one range ascend.
        """
        request, (_, choosers, width) = self.request, self.chosen.shape
        blocks, offsets = _cut(self.keys, self.grain.block_k, request.k, request.cu_seqlens_k is not None)
        lists = len(blocks.start) * choosers
        owner = (offsets[self.q_blocks.sequence, None, None] + self.chosen) * choosers
        owner = owner + _arange(request, choosers)[:, None]
        owner, order = owner.where(_arange(request, width) < self.counts[..., None], lists).flatten().sort(stable=True)
        bounds = torch.searchsorted(owner, _arange(request, lists + 1))
        end = (self.queries.starts + self.queries.lengths)[blocks.sequence]
        return (
            _table(blocks.start, blocks.size, blocks.position, end),
            _table(bounds[:-1], bounds[1:]).view(-1, choosers, 2),
            self.q_blocks.start[order // (choosers * width)],
        )

    def _candidates(self) -> tuple[Tensor, Tensor]:
        """Key blocks at the kernels' grain, and whether each counts. They broadcast to (blocks, choosers, width)."""
        request, (sequence, position, start, _) = self.request, self.q_blocks
        pieces = request.block_k // self.grain.block_k
        if (mask := request.block_mask) is not None:
            # A mask may be smaller than an overestimated length, so its own size sets the bounds.
            row = position // request.block_q
            kept = mask[sequence % len(mask), :, row.clamp(max=mask.shape[2] - 1)] != 0
            kept = kept & (row < mask.shape[2])[:, None, None]
            chosen = _arange(request, mask.shape[3])
        else:
            assert request.block_indices is not None
            indices = request.block_indices.flatten(0, -3)
            indices = indices[start.clamp(max=len(indices) - 1)]
            chosen = indices.clamp(-1, request.capacity // request.block_k + 1).int().sort().values
            kept = chosen.diff(prepend=chosen[..., :1] - 1) > 0
        if pieces > 1:
            chosen = (chosen[..., None] * pieces + _arange(request, pieces)).flatten(-2)
            kept = kept.repeat_interleave(pieces, -1)
        return chosen, kept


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


def _cut(extents: Extents, size: int, tokens: Tensor, packed: bool) -> tuple[Blocks, Tensor]:
    """Cut every sequence into blocks. Also returns the number of each sequence's first block."""
    batch, room = len(extents.starts), tokens.shape[-3]
    bound = min(room, room // size + batch) if packed else batch * -(-room // size)
    offsets = torch.nn.functional.pad(((extents.lengths + size - 1) // size).cumsum(0, dtype=torch.int32), (1, 0))
    sequence, block = locate_tokens(offsets, bound)
    lengths = extents.lengths[sequence]
    position = lengths.minimum(block.long() * size).int()
    return Blocks(
        sequence, position, extents.starts[sequence] + position, (lengths - position).clamp(max=size)
    ), offsets


def _arange(request: Request, count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=request.q.device)


def _table(*columns: Tensor) -> Tensor:
    return torch.stack([column.int() for column in columns], dim=-1)
