"""The tiles that a program visits. *Inner* tiles are wholly visible. Those at an *edge* need the mask, and a loop.

Windows give the tiles in closed form. For masks that are tensors, survey.py has listed them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .scores import Rules, seeing_queries, visible_keys
from .sequences import Batch, Sequence, clamp, own_tile
from .tensors import entry, unpack


class Visits(NamedTuple):
    """A list for each program: the two counts, the inner entries, unused room, and the edge's entries backwards."""

    lists: Any  # a Table (key head, tile)
    room: Any  # for entries. It is packed
    span: tl.constexpr  # the tiles of one entry. It exceeds 1 only where the lists would otherwise grow too long


class Walk(NamedTuple):
    first: Any  # the range of keys or rows that take part. Those outside it may hold NaN, and are not read
    end: Any
    first_tile: Any
    tiles: Any
    first_inner: Any
    inner_tiles: Any
    entries: Any  # of its list, if it has one


@triton.jit
def walk_keys(
    batch: Batch, rules: Rules, visits: Visits, sequence: Sequence, first_row: tl.tensor, ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> Walk:  # fmt: skip
    """The keys that a tile of rows sees."""
    first_query = first_row // batch.group
    last_query = tl.minimum((first_row + ROWS - 1) // batch.group, sequence.q.length - 1)
    first, inner_end = visible_keys(rules, sequence, first_query)
    inner_first, end = visible_keys(rules, sequence, last_query)
    if rules.tree is not None:
        inner_end = clamp(sequence.k.length - sequence.q.length, 0, inner_end)
    end = tl.where(first_query <= last_query, end, 0)
    return _walk(batch, visits, first, end, inner_first, inner_end, KEYS, False)


@triton.jit
def walk_rows(
    batch: Batch, rules: Rules, visits: Visits, sequence: Sequence, first_key: tl.tensor, ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> Walk:  # fmt: skip
    """The rows that see a tile of keys."""
    last_key, group = tl.minimum(first_key + KEYS, sequence.k.length) - 1, batch.group
    first, inner_end = seeing_queries(rules, sequence, first_key)
    inner_first, end = seeing_queries(rules, sequence, last_key)
    if rules.tree is not None:
        inner_end = tl.where(last_key < sequence.k.length - sequence.q.length, inner_end, 0)
    end = tl.where(first_key <= last_key, end, 0)
    return _walk(batch, visits, first * group, end * group, inner_first * group, inner_end * group, ROWS, True)


@triton.jit
def _walk(
    batch: Batch, visits: Visits, first: tl.tensor, end: tl.tensor, inner_first: tl.tensor, inner_end: tl.tensor,
    BLOCK: tl.constexpr, BY_KEYS: tl.constexpr,
) -> Walk:  # fmt: skip
    if visits is None:
        low = first // BLOCK
        high = tl.where(first < end, tl.cdiv(end, BLOCK), low)
        inner_low = clamp(tl.cdiv(inner_first, BLOCK), low, high)
        inner_high = clamp(inner_end // BLOCK, inner_low, high)
        walk = Walk(first, end, low, high - low, inner_low, inner_high - inner_low, 0)
    else:
        counts = own_list(batch, visits, BY_KEYS)
        inner, edge = tl.load(counts).to(tl.int32) * visits.span, tl.load(counts + 1).to(tl.int32) * visits.span
        walk = Walk(first, end, 0, inner + edge, 0, inner, counts + 2)
    return walk


@triton.jit
def own_list(batch: Batch, visits: Visits, BY_KEYS: tl.constexpr) -> tl.tensor:
    head_k, tile, _ = own_tile(batch, BY_KEYS)
    return entry(visits.lists, head_k, tile)


@triton.jit
def own_steps(walk: Walk, AT_EDGE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The inner tiles come first. The launch grid's second axis splits the steps among several programs."""
    share = tl.cdiv(walk.tiles, tl.num_programs(1))
    start = tl.program_id(1) * share
    if AT_EDGE:
        start, stop = tl.maximum(start, walk.inner_tiles), tl.minimum(start + share, walk.tiles)
    else:
        stop = tl.minimum(start + share, walk.inner_tiles)
    return start, stop


@triton.jit
def take_step(
    walk: Walk, visits: Visits, step: tl.tensor, AT_EDGE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first key or row, all of them, and those that may be read."""
    if AT_EDGE:
        step -= walk.inner_tiles
    if visits is not None:
        place = unpack(visits.room) - 1 - step // visits.span if AT_EDGE else step // visits.span
        tile = tl.load(walk.entries + place).to(tl.int32) * visits.span + step % visits.span
    elif AT_EDGE:
        tile = walk.first_tile + step
        tile = tl.where(tile < walk.first_inner, tile, tile + walk.inner_tiles)
    else:
        tile = walk.first_inner + step
    lines = tile * BLOCK + tl.arange(0, BLOCK)
    readable = (lines >= walk.first) & (lines < walk.end) if AT_EDGE else tl.full((BLOCK,), True, tl.int1)
    return tile * BLOCK, lines, readable
