"""Tables that tell the kernels what to visit. They are built on the device, by the kernels of table_kernels.py.

Both sparse forms become one: every block of queries has a list of key blocks for each *chooser*, the heads that
share a choice. `block_indices` is the case of one query a block. Dense, varlen and cached calls become one too:
tokens and key slots are numbered along the flattened leading axes of q and k.

The host does not know how many blocks a mask keeps, so each of its lists has room for a whole row or column. A large
mask is therefore served in batches of blocks, whose tables have a bounded size.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.attention.prepared import kept_for, prepared
from ..._core.attention.request import AnyCall, Request
from ..._core.checks import MAX_SEQLEN
from ..common.layouts import is_dense
from .table_kernels import Table

MOST_TOKENS = 2**23  # in a sequence: the key kernel holds positions, and their sums with a window, in fp32
MOST_ENTRIES = 2**23  # in one batch of a mask's lists
_UNUSED = -1


class Grain(NamedTuple):
    """How the kernels cut a call up."""

    span: int  # queries per block
    block_k: int  # keys per block, never across two pages
    pack: int  # heads that share their keys and their choice of blocks


class Tables(NamedTuple):
    """For some blocks of queries, the key blocks that they chose. Or, for some blocks of keys, who chose them.

    A row of `blocks` for queries: the first token, the queries, the diagonal, the end of the keys, the sequence.
    Their entries are pairs: a key block's first position in its sequence, and its first slot.

    A row of `blocks` for keys: the first slot, the keys, the position, the end of the queries, the readers' origin.
    Their entries are query blocks, counted from that origin. Those of one range ascend.
    """

    blocks: Tensor  # (blocks, 5)
    ranges: Tensor  # (blocks, choosers, 2) in `entries`
    entries: Tensor


def choice_of(facts: AnyCall) -> Any:
    """The call's `block_mask` or its `block_indices`."""
    return facts.mask.block_indices if facts.mask.block_mask is None else facts.mask.block_mask


def grain_of(facts: AnyCall) -> Grain:
    pack = facts.heads // max(facts.heads_k, _choosers(facts))
    return Grain(max(facts.mask.block_q, 1), math.gcd(facts.mask.block_k, facts.page_size), pack)


def window_of(request: Request) -> tuple[int, int]:
    left, right = (MAX_SEQLEN if side < 0 else side for side in (request.mask.window_left, request.mask.window_right))
    return left, right


class Schedule:
    def __init__(self, request: Request, launch: Callable[..., None]) -> None:
        self.request, self.launch, self.grain = request, launch, grain_of(request)
        self.masked, self.choosers = request.mask.block_mask is not None, _choosers(request)
        self.given = choice_of(request)
        self.kept = kept_for(self.given)
        self.query_blocks = _count_blocks(request, request.q, request.layout.cu_seqlens_q, self.grain.span)
        # Offsets and lengths may be refilled between calls, so only a dense call's tables can serve another.
        self.reusable = self.given in prepared and is_dense(request)
        self.tables = self.kept if self.reusable else {}

    def for_queries(self, splits: int = 1) -> Iterable[Tables]:
        """With `splits`, q is repeated that many times, and each copy visits its share of the chosen blocks."""
        return self._tables(("queries", splits), self._for_queries(splits))

    def for_keys(self) -> Iterable[Tables]:
        return self._tables("keys", self._for_keys())

    def _tables(self, name: Any, batches: Iterator[Tables]) -> Iterable[Tables]:
        if self.masked and not self.reusable:
            return batches
        call = self.request
        key = name, call.q.shape[:2], call.k.shape[1], window_of(call), self.grain
        if key not in self.tables:
            self.tables[key] = list(map(_compacted, batches) if self.masked else batches)
        tables: list[Tables] = self.tables[key]
        return tables

    def _for_queries(self, splits: int) -> Iterator[Tables]:
        request, pieces = self.request, self.request.mask.block_k // self.grain.block_k
        width, tokens = self.given.shape[-1] * pieces, request.q.shape[:-2].numel()
        pages = self._new(1, 1) if request.layout.block_table is None else request.layout.block_table.int().contiguous()
        for first, count in self._batches(self.query_blocks, width):
            blocks, ranges = self._new(splits, count, 5), self._new(splits, count, self.choosers, 2)
            chosen = blocks.new_full((self.choosers * count * width, 2), _UNUSED)
            inputs = self._sequences, self._choice, pages, first, *self.grain[:2], *window_of(request)
            paging = pieces, request.page_size, len(request.k) - 1
            self.launch(Table("queries", self.masked), blocks, ranges, chosen, *inputs, *paging, tokens)
            yield Tables(blocks.flatten(0, 1), ranges.flatten(0, 1), chosen)

    def _for_keys(self) -> Iterator[Tables]:
        request, width = self.request, self.given.shape[-2]
        total = _count_blocks(request, request.k, request.layout.cu_seqlens_k, self.grain.block_k)
        for first, count in self._batches(total, width):
            blocks, ranges = self._new(count, 5), self._new(count, self.choosers, 2)
            if self.masked:
                readers = searched = blocks.new_full((self.choosers * count * width,), _UNUSED)
            else:
                searched, readers = self._tokens_by_slot()
            inputs = self._sequences, self._choice, first, *self.grain[:2], *window_of(request)
            self.launch(Table("keys", self.masked), blocks, ranges, searched, *inputs)
            yield Tables(blocks, ranges, readers)

    def _tokens_by_slot(self) -> tuple[Tensor, Tensor]:
        """For each chooser in turn, the slots that `block_indices` chose in ascending order, and who chose each."""
        (tables,) = self.for_queries()
        slots, order = tables.entries[:, 1].view(self.choosers, -1).sort(stable=True)
        return slots.flatten(), (order // self.given.shape[-1]).int().flatten()

    def _batches(self, blocks: int, width: int) -> list[tuple[int, int]]:
        step = max(1, MOST_ENTRIES // (self.choosers * width)) if self.masked else blocks
        return [(first, min(step, blocks - first)) for first in range(0, blocks, step)]

    @cached_property
    def _choice(self) -> Tensor:
        choice: Tensor = self.given
        if self.masked:
            return choice.view(torch.uint8).contiguous()
        if "sorted" not in self.kept:
            self.kept["sorted"] = choice.flatten(0, -3).clamp(-1, MOST_TOKENS).int().sort().values.contiguous()
        choice = self.kept["sorted"]
        return choice

    @cached_property
    def _sequences(self) -> Tensor:
        call, sequences, absent = self.request, self._new(self.request.batch, 2, 3), self._new(1)
        layout, table = call.layout, call.layout.block_table
        vectors = [layout.cu_seqlens_q, layout.seqused_q, layout.cu_seqlens_k, layout.seqused_k]
        vectors += [layout.cache_leftpad, layout.cache_batch_idx]
        kernel = Table("sequences", given=tuple(x is not None for x in (*vectors, table)))
        tensors = [absent if x is None else x.int().contiguous() for x in vectors]
        sizes = len(call.k if table is None else table) - 1, call.q.shape[-3], call.capacity
        self.launch(kernel, sequences, *tensors, *sizes, *self.grain[:2])
        return sequences

    def _new(self, *shape: int) -> Tensor:
        return self.request.q.new_empty(shape, dtype=torch.int32)


def _choosers(facts: AnyCall) -> int:
    return choice_of(facts).shape[-2 if facts.mask.block_mask is None else 1]


def _count_blocks(request: Request, tokens: Tensor, cu_seqlens: Tensor | None, size: int) -> int:
    """An upper bound, which matches the numbering of the sequences' first blocks."""
    room = tokens.shape[-3]
    if cu_seqlens is None:
        return request.batch * -(-room // size)
    return room // size + request.batch * (size > 1)


def _compacted(tables: Tables) -> Tables:
    """Without the unused entries, which takes a host read."""
    used = tables.entries.view(len(tables.entries), -1)[:, 0] != _UNUSED
    used[-1] = True  # a kernel takes no empty tensor
    before = pad(used.cumsum(0, dtype=torch.int32), (1, 0))
    return Tables(tables.blocks, before[tables.ranges], tables.entries[used])
