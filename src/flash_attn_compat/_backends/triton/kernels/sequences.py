"""Which tile of which sequence a program takes, and where that sequence's tokens lie.

Every offset, length, row and page number that comes from the device is clamped, so that a wrong one gives a wrong
result but no access outside a tensor.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._core.attention.request import Request
from ...common import extents
from .tensors import Place, Vector, as_table, as_vector, entry, item, pack, static, unpack

extent = triton.jit(extents.extent)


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
    cu_seqlens_q: Any  # this and the next five are Vectors
    cu_seqlens_k: Any
    seqused_q: Any
    seqused_k: Any
    leftpad: Any
    batch_idx: Any
    block_table: Any


def batch_of(request: Request) -> Batch:
    layout, pages = request.layout, request.k.shape[0]
    rows_k = pages if layout.block_table is None else layout.block_table.shape[0]
    sizes = request.batch, request.heads_k, request.q.shape[-3], request.capacity, rows_k, pages
    vectors = (
        *(layout.cu_seqlens_q, layout.cu_seqlens_k, layout.seqused_q, layout.seqused_k),
        *(layout.cache_leftpad, layout.cache_batch_idx),
    )
    shape = static(request.heads // request.heads_k), static(request.page_size)
    return Batch._make([*map(pack, sizes), *shape, *map(as_vector, vectors), as_table(layout.block_table)])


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


@triton.jit
def divide(x: tl.tensor, DIVISOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The quotient and the remainder of what is not negative. Without a sign, they take fewer instructions."""
    x = x.to(tl.uint32)
    return (x // DIVISOR).to(tl.int32), (x % DIVISOR).to(tl.int32)


@triton.jit
def locate(batch: Batch, number: tl.tensor, head_k: tl.tensor) -> Sequence:
    row, start, length, span = extent(
        item, clamp, number, unpack(batch.tokens_q), batch.cu_seqlens_q, batch.seqused_q, None, None, 0, False
    )
    q = Extent(row, start, length, span)
    row, start, length, span = extent(
        item, clamp, number, unpack(batch.capacity), batch.cu_seqlens_k, batch.seqused_k, batch.leftpad,
        batch.batch_idx, unpack(batch.rows_k) - 1, batch.page_size > 0,
    )  # fmt: skip
    return Sequence(number, head_k, q, Extent(row, start, length, span))


def count_tiles(request: Request, lines: int, block: int, packed: bool) -> int:
    """The programs for one key head, where a row of the tensor has so many lines (rows of a tile, or keys)."""
    return lines // block + request.batch + 1 if packed else request.batch * -(-lines // block)


@triton.jit
def find_tile(
    size: tl.tensor, cu_seqlens: Vector, tokens: tl.tensor, tile: tl.tensor, tiles: tl.tensor, LINES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's sequence, and its first line there. A token has LINES lines, and a tile BLOCK.

    The tiles of packed sequence `b` begin at `cu_seqlens[b] * LINES // BLOCK + b + 1`. That leaves at most one idle
    program for each sequence, whatever their lengths are. The padding before the first offset is sequence -1.
    """
    if cu_seqlens is None:
        each = tiles // unpack(size)
        number, first_tile = tile // each, tile // each * each
    else:
        number, first_tile, beyond = tl.zeros_like(tile) - 1, tl.zeros_like(tile), unpack(size)
        while beyond - number > 1:
            middle = (number + beyond) // 2
            begins = clamp(item(cu_seqlens, middle), 0, unpack(tokens)) * LINES // BLOCK + middle + 1
            number = tl.where(begins <= tile, middle, number)
            first_tile = tl.where(begins <= tile, begins, first_tile)
            beyond = tl.where(begins <= tile, beyond, middle)
    return number, (tile - first_tile) * BLOCK


@triton.jit
def own_tile(batch: Batch, BY_KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's key head, its tile, and the tiles of one head.

    Under a causal mask the last queries and the first keys take longest, so they go first, and for several heads at
    once. With more than a few heads at once, their keys would not stay in the cache.
    """
    program = tl.program_id(0) if BY_KEYS else tl.num_programs(0) - 1 - tl.program_id(0)
    heads = unpack(batch.heads_k)
    tiles, together = tl.num_programs(0) // heads, tl.minimum(heads & -heads, 8)
    return program // (tiles * together) * together + program % together, program // together % tiles, tiles


@triton.jit
def find_rows(batch: Batch, BLOCK: tl.constexpr) -> tuple[Sequence, tl.tensor]:
    head_k, tile, tiles = own_tile(batch, False)
    number, first = find_tile(batch.size, batch.cu_seqlens_q, batch.tokens_q, tile, tiles, batch.group, BLOCK)
    found = locate(batch, tl.maximum(number, 0), head_k)
    q = _with_padding(batch, found.q, number, batch.cu_seqlens_q, batch.tokens_q)
    return Sequence(found.number, head_k, q, found.k), first


@triton.jit
def find_keys(batch: Batch, BLOCK: tl.constexpr) -> tuple[Sequence, tl.tensor]:
    head_k, tile, tiles = own_tile(batch, True)
    number, first = find_tile(batch.size, batch.cu_seqlens_k, batch.capacity, tile, tiles, 1, BLOCK)
    found = locate(batch, tl.maximum(number, 0), head_k)
    k = _with_padding(batch, found.k, number, batch.cu_seqlens_k, batch.capacity)
    return Sequence(found.number, head_k, found.q, k), first


@triton.jit
def _with_padding(batch: Batch, own: Extent, number: tl.tensor, cu_seqlens: Vector, tokens: tl.tensor) -> Extent:
    """Sequence -1 spans the tokens before the first offset, and the last sequence those after the last."""
    row, start, length, span = own
    if cu_seqlens is not None:
        span = tl.where(number < 0, start, tl.where(number == unpack(batch.size) - 1, unpack(tokens) - start, span))
        start, length = tl.where(number < 0, 0, start), tl.where(number < 0, 0, length)
    return Extent(row, start, length, span)


@triton.jit
def place_rows(batch: Batch, sequence: Sequence, rows: tl.tensor, mask: tl.tensor) -> Place:
    """In q and the tensors like it."""
    query, member = divide(rows, batch.group)
    return Place(sequence.q.row, sequence.q.start + query, sequence.head_k * batch.group + member, mask)


@triton.jit
def place_keys(batch: Batch, sequence: Sequence, keys: tl.tensor, mask: tl.tensor) -> Place:
    """In k and the tensors like it. Only the page numbers of the keys in the mask are read."""
    row, slot = sequence.k.row, sequence.k.start + keys
    if batch.block_table is not None:
        column, slot = divide(slot, batch.page_size)
        row = clamp(tl.load(entry(batch.block_table, row, column), mask=mask, other=0), 0, unpack(batch.pages) - 1)
    return Place(row, slot, sequence.head_k, mask)
