"""For masks that are tensors: a kernel that lists the tiles which each program of another kernel must visit.

Each mask is judged on its own. So a tile that only several masks together hide is visited, as an edge.
"""

import triton
import triton.language as tl

from .grids import Grid, find_cells
from .scores import INFINITY, Rows, Rules, describe_rows
from .sequences import Batch, find_keys, find_rows
from .tensors import unpack
from .walks import Visits, own_list, walk_keys, walk_rows


@triton.constexpr_function
def count_columns(block_k: int, keys: int) -> int:
    """The blocks that a tile of keys can touch, rounded up to a power of two."""
    count = -(-keys // block_k) + (keys % block_k > 0 and block_k % keys > 0)
    return 1 << (count - 1).bit_length()


@triton.jit
def survey(
    batch: Batch,
    rules: Rules,
    visits: Visits,
    BY_KEYS: tl.constexpr,  # whether a program has a tile of keys, and lists tiles of rows
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TILES: tl.constexpr,  # that are judged at once
) -> None:
    if BY_KEYS:
        sequence, own = find_keys(batch, KEYS)
        walk = walk_rows(batch, rules, None, sequence, own, ROWS, KEYS)
    else:
        sequence, own = find_rows(batch, ROWS)
        walk = walk_keys(batch, rules, None, sequence, own, ROWS, KEYS)
    counts, room = own_list(batch, visits, BY_KEYS), unpack(visits.room)
    stop = tl.minimum(walk.first_tile + walk.tiles, room)
    pair = tl.arange(0, TILES * ROWS)  # of a tile and a row
    inner, edge = tl.zeros_like(room), tl.zeros_like(room)
    for start in range(walk.first_tile, stop, TILES):
        if BY_KEYS:
            lines, first_key = start * ROWS + pair, own + tl.zeros_like(pair)
        else:
            lines, first_key = own + pair % ROWS, (start + pair // ROWS) * KEYS
        some, every = _judge(rules, describe_rows(batch, rules, sequence, lines), first_key, KEYS)
        if not BY_KEYS:  # the results of rows past the end are thrown away
            every |= lines >= sequence.q.length * batch.group

        tiles = start + tl.arange(0, TILES)
        visited = _any(tl.reshape(some, (TILES, ROWS))) & (tiles < stop)
        at_edge = visited & _any(tl.reshape(~every, (TILES, ROWS)))
        inner = _extend(counts + 2, 1, inner, tiles, visited & ~at_edge)
        edge = _extend(counts + 1 + room, -1, edge, tiles, at_edge)
    tl.store(counts, inner)
    tl.store(counts + 1, edge)


@triton.jit
def _judge(rules: Rules, rows: Rows, first_key: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Whether each row may see some key of its tile, and whether it sees every one."""
    some = tl.maximum(rows.first, first_key) < tl.minimum(rows.end, first_key + KEYS)
    every = (rows.first <= first_key) & (first_key + KEYS <= rows.end)
    if rules.tree is not None:
        every &= first_key + KEYS <= rows.offset
    if rules.bias is not None:  # it is added to inner tiles too
        values, _ = _read(rules.bias, rows, first_key, some, KEYS)
        some &= _any(values != -INFINITY)
    if rules.blocks is not None:
        values, inside = _read(rules.blocks, rows, first_key, some, KEYS)
        some, every = some & _any(values != 0), every & ~_any(inside & (values == 0))
    if rules.dense is not None:
        values, _ = _read(rules.dense, rows, first_key, some, KEYS)
        some, every = some & _any(values != 0), every & ~_any(values == 0)
    return some, every


@triton.jit
def _read(
    grid: Grid, rows: Rows, first_key: tl.tensor, wanted: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's entries for its tile, and which of them lie in the tile. The others are 0."""
    columns = (first_key // grid.block_k)[:, None] + tl.arange(0, count_columns(grid.block_k, KEYS))[None, :]
    inside = tl.full(columns.shape, True, tl.int1)
    if grid.block_k * columns.shape[1] != KEYS:
        inside = columns <= ((first_key + KEYS - 1) // grid.block_k)[:, None]
    pointers, exists = find_cells(grid, rows.lines, columns, 1)
    return tl.load(tl.broadcast_to(pointers, columns.shape), mask=exists & inside & wanted[:, None], other=0), inside


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 1) != 0


@triton.jit
def _extend(
    entries: tl.tensor, DIRECTION: tl.constexpr, count: tl.tensor, tiles: tl.tensor, chosen: tl.tensor
) -> tl.tensor:
    """Returns the new count."""
    flags = chosen.to(tl.int32)
    tl.store(entries + DIRECTION * (count + tl.cumsum(flags, 0) - 1), tiles, mask=chosen)
    return count + tl.sum(flags, 0)
