"""Masks and biases that are tensors. They are read through their strides, and never outside their sizes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...._core.attention.request import Request
from .tensors import pack, static, strides_of, unpack


class Grid(NamedTuple):
    """A tensor (sequence, head, query, key). An entry may stand for several heads, and for a block of tokens."""

    base: Any
    sequence_stride: Any  # this and the next four are packed. They count units, except for `queries`
    head_stride: Any
    query_stride: Any
    queries: Any
    keys: Any
    key_stride: Any
    unit: tl.constexpr  # elements. It tells the compiler how wide a load may be
    by_query: tl.constexpr  # False if the axis is broadcast
    by_key: tl.constexpr
    heads: tl.constexpr  # of one entry
    block_q: tl.constexpr
    block_k: tl.constexpr
    is_packed: tl.constexpr  # whether its queries are the tokens of a packed q, and not places in a sequence
    is_shared: tl.constexpr  # by the rows of a tile, so that it is read as a single line


def as_grid(
    x: Tensor | None, request: Request, block: tuple[int, int] = (1, 1), is_packed: bool = False
) -> Grid | None:
    if x is None:
        return None
    *outer, key_stride = strides_of(x, 4)
    _, heads, queries, keys = (1,) * (4 - x.dim()) + x.shape
    widest = 16 // x.itemsize
    unit = 1 if any(size % widest for size in (keys, *outer)) else widest  # so that lengths make only two variants
    heads = request.heads // (heads if outer[1] else 1)
    is_shared = not outer[2] and heads % (request.heads // request.heads_k) == 0
    return Grid._make([
        x,
        *(pack(stride // unit) for stride in outer),
        pack(queries),
        pack(keys // unit),
        key_stride,
        *map(static, (unit, outer[2] > 0, key_stride > 0, heads, *block, is_packed, is_shared)),
    ])  # fmt: skip


class Lines(NamedTuple):
    """Which lines of a grid the rows of a tile take."""

    sequence: Any
    first_head: Any  # of their group
    start: Any  # of the sequence, in a packed q
    head: Any  # this and the next are vectors
    query: Any


@triton.jit
def find_lines(grid: Grid, at: Lines) -> tuple[tl.tensor, tl.tensor]:
    """The address of each row's line, and whether the grid has it. A shared grid gives one for all rows."""
    head = at.first_head + tl.arange(0, 1) if grid.is_shared else at.head
    units = at.sequence.to(tl.int64) * (grid.sequence_stride >> 4)
    units += (head // grid.heads).to(tl.int64) * (grid.head_stride >> 4)
    exists = tl.full(head.shape, True, tl.int1)
    if grid.by_query:
        line = (at.query + at.start if grid.is_packed else at.query) // grid.block_q
        units += line.to(tl.int64) * (grid.query_stride >> 4)
        exists = line < unpack(grid.queries)
    return grid.base + units * grid.unit, exists


@triton.jit
def find_cells(grid: Grid, at: Lines, columns: tl.tensor, KEY_AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of these columns, which have two axes, and which of them the grid has."""
    lines, exists = find_lines(grid, at)
    pointers, exists = tl.expand_dims(lines, KEY_AXIS), tl.expand_dims(exists, KEY_AXIS)
    if grid.by_key:
        pointers += columns.to(tl.int64) * grid.key_stride
        exists &= columns < unpack(grid.keys) * grid.unit
    return pointers, exists


@triton.jit
def look_up(grid: Grid, at: Lines, first_key: tl.tensor, KEYS: tl.constexpr, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """For a tile of keys, in a shape that broadcasts to its scores. Outside the grid it is 0."""
    keys = first_key + tl.arange(0, 1 if grid.block_k % KEYS == 0 else KEYS)
    pointers, exists = find_cells(grid, at, tl.expand_dims(keys // grid.block_k, 1 - KEY_AXIS), KEY_AXIS)
    return tl.load(pointers, mask=exists, other=0)
