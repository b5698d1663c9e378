"""Which tile of which sequence a program takes, and where that sequence's tokens lie.

Every offset, length, row and page number that comes from the device is clamped here, so that a wrong one gives a wrong
result but no access outside a tensor.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._core.attention.request import Request
from .tensors import Place, as_table, entry, pack, static, unpack


class Batch(NamedTuple):
    """The request's fields that place its tokens. The sizes are packed."""

    size: Any
    heads_k: Any
    tokens_q: Any  # in a row of q
    capacity: Any  # the slots that one sequence of keys can address
    rows_k: Any  # of k, or of the block table
    pages: Any
    group: tl.constexpr
    page_size: tl.constexpr
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    seqused_q: Any
    seqused_k: Any
    leftpad: Any
    batch_idx: Any
    block_table: Any


def batch_of(request: Request) -> Batch:
    table, pages = request.layout.block_table, request.k.shape[0]
    rows_k = pages if table is None else table.shape[0]
    sizes = request.batch, request.heads_k, request.q.shape[-3], request.capacity, rows_k, pages
    vectors = (
        *(request.layout.cu_seqlens_q, request.layout.cu_seqlens_k, request.layout.seqused_q, request.layout.seqused_k),
        *(request.layout.cache_leftpad, request.layout.cache_batch_idx),
    )
    return Batch._make([
        *map(pack, sizes),
        static(request.heads // request.heads_k),
        static(request.page_size),
        *(None if x is None else x.contiguous() for x in vectors),
        None if table is None else as_table(table),
    ])  # fmt: skip


class Extent(NamedTuple):
    """The queries or the keys of one sequence."""

    row: Any
    start: Any
    length: Any
    span: Any  # with the padding that follows, for which the kernels write zeros


class Sequence(NamedTuple):
    number: Any
    head_k: Any
    q: Any  # an Extent
    k: Any


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high).to(tl.int32)


def count_tiles(request: Request, lines: int, block: int, packed: bool) -> int:
    """The programs for one key head, where a row of the tensor has so many lines (rows of a tile, or keys)."""
    return lines // block + request.batch if packed else request.batch * -(-lines // block)


@triton.jit
def _find_tile(
    batch: Batch, cu_seqlens: tl.tensor, tokens: tl.tensor, LINES: tl.constexpr, BLOCK: tl.constexpr, program: tl.tensor
) -> tuple[Sequence, tl.tensor]:
    """A program's sequence, and the first line of its tile. A token has LINES lines, and a tile BLOCK.

    The tiles of packed sequence `b` begin at `cu_seqlens[b] * LINES // BLOCK + b`. That leaves at most one idle program
    for each sequence, whatever their lengths are.
    """
    tiles = tl.num_programs(0) // unpack(batch.heads_k)
    head_k, tile = program // tiles, program % tiles
    if cu_seqlens is None:
        each = tiles // unpack(batch.size)
        number = tile // each
        tile = tile % each
    else:
        number, first_tile, beyond = tl.zeros_like(tile), tl.zeros_like(tile), unpack(batch.size)
        while beyond - number > 1:
            middle = (number + beyond) // 2
            begins = clamp(tl.load(cu_seqlens + middle), 0, unpack(tokens)) * LINES // BLOCK + middle
            number = tl.where(begins <= tile, middle, number)
            first_tile = tl.where(begins <= tile, begins, first_tile)
            beyond = tl.where(begins <= tile, beyond, middle)
        tile -= first_tile
    q = _extent(batch, number, batch.cu_seqlens_q, batch.seqused_q, unpack(batch.tokens_q))
    return Sequence(number, head_k, q, _keys(batch, number)), tile * BLOCK


@triton.jit
def find_rows(batch: Batch, BLOCK: tl.constexpr) -> tuple[Sequence, tl.tensor]:
    """Later queries go first, because under a causal mask they take longest."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    return _find_tile(batch, batch.cu_seqlens_q, batch.tokens_q, batch.group, BLOCK, program)


@triton.jit
def find_keys(batch: Batch, BLOCK: tl.constexpr) -> tuple[Sequence, tl.tensor]:
    return _find_tile(batch, batch.cu_seqlens_k, batch.capacity, 1, BLOCK, tl.program_id(0))


@triton.jit
def _extent(batch: Batch, number: tl.tensor, cu_seqlens: tl.tensor, seqused: tl.tensor, room: tl.tensor) -> Extent:
    row, start, length, span = number, 0, room, room
    if cu_seqlens is not None:
        row = 0
        start = clamp(tl.load(cu_seqlens + number), 0, room)
        length = clamp(tl.load(cu_seqlens + number + 1), start, room) - start
        span = tl.where(number == unpack(batch.size) - 1, room - start, length)
    if seqused is not None:
        length = clamp(tl.load(seqused + number), 0, length)
    return Extent(row, start, length, span)


@triton.jit
def _keys(batch: Batch, number: tl.tensor) -> Extent:
    room = unpack(batch.capacity)
    if batch.block_table is None:
        row, start, length, span = _extent(batch, number, batch.cu_seqlens_k, batch.seqused_k, room)
    else:
        if batch.cu_seqlens_k is not None:
            room = clamp(tl.load(batch.cu_seqlens_k + number + 1) - tl.load(batch.cu_seqlens_k + number), 0, room)
        row, start, length, span = _extent(batch, number, None, batch.seqused_k, room)
    if batch.batch_idx is not None:
        row = clamp(tl.load(batch.batch_idx + number), 0, unpack(batch.rows_k) - 1)
    if batch.leftpad is not None:
        pad = clamp(tl.load(batch.leftpad + number), 0, length)
        start, length, span = start + pad, length - pad, span - pad
    return Extent(row, start, length, span)


@triton.jit
def place_rows(batch: Batch, sequence: Sequence, rows: tl.tensor, first: tl.tensor, end: tl.tensor) -> Place:
    """In q and the tensors like it. Only the rows from `first` to `end` are accessed."""
    head = sequence.head_k * batch.group + rows % batch.group
    return Place(sequence.q.row, sequence.q.start + rows // batch.group, head, (rows >= first) & (rows < end))


@triton.jit
def place_keys(batch: Batch, sequence: Sequence, keys: tl.tensor, first: tl.tensor, end: tl.tensor) -> Place:
    """In k and the tensors like it. Only the keys from `first` to `end` are accessed, and only their page numbers."""
    mask = (keys >= first) & (keys < end)
    row, slot = sequence.k.row, sequence.k.start + keys
    if batch.block_table is not None:
        page = tl.load(entry(batch.block_table, row, slot // batch.page_size), mask=mask, other=0)
        row, slot = clamp(page, 0, unpack(batch.pages) - 1), slot % batch.page_size
    return Place(row, slot, sequence.head_k, mask)
