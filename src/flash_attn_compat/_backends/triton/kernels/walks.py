"""The tiles that a program visits. Only those at the edges of its range need the mask, so they get their own loop."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .scores import Rules, seeing_queries, visible_keys
from .sequences import Batch, Sequence, clamp


class Walk(NamedTuple):
    first: Any  # the range of keys or rows that take part. Those outside it may hold NaN, and are not read
    end: Any
    first_tile: Any
    tiles: Any
    first_inner: Any  # the tiles in which everything is visible
    inner_tiles: Any


@triton.jit
def walk_keys(
    batch: Batch, rules: Rules, sequence: Sequence, first_row: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> Walk:
    """The keys that a tile of rows sees."""
    first_query = first_row // batch.group
    last_query = tl.minimum((first_row + ROWS - 1) // batch.group, sequence.q.length - 1)
    first, inner_end = visible_keys(rules, sequence, first_query)
    inner_first, end = visible_keys(rules, sequence, last_query)
    return _walk(first, tl.where(first_query <= last_query, end, 0), inner_first, inner_end, KEYS)


@triton.jit
def walk_rows(
    batch: Batch, rules: Rules, sequence: Sequence, first_key: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> Walk:
    """The rows that see a tile of keys."""
    last_key = tl.minimum(first_key + KEYS, sequence.k.length) - 1
    first, inner_end = seeing_queries(rules, sequence, first_key)
    inner_first, end = seeing_queries(rules, sequence, last_key)
    end = tl.where(first_key <= last_key, end, 0)
    return _walk(first * batch.group, end * batch.group, inner_first * batch.group, inner_end * batch.group, ROWS)


@triton.jit
def _walk(first: tl.tensor, end: tl.tensor, inner_first: tl.tensor, inner_end: tl.tensor, BLOCK: tl.constexpr) -> Walk:
    """The launch grid's second axis splits the tiles among several programs."""
    low = first // BLOCK
    high = tl.where(first < end, tl.cdiv(end, BLOCK), low)
    share = tl.cdiv(high - low, tl.num_programs(1))
    low = tl.minimum(low + tl.program_id(1) * share, high)
    high = tl.minimum(low + share, high)
    inner_low = clamp(tl.cdiv(inner_first, BLOCK), low, high)
    inner_high = clamp(inner_end // BLOCK, inner_low, high)
    return Walk(first, end, low, high - low, inner_low, inner_high - inner_low)


@triton.jit
def count_steps(walk: Walk, AT_EDGE: tl.constexpr) -> tl.tensor:
    return walk.tiles - walk.inner_tiles if AT_EDGE else walk.inner_tiles


@triton.jit
def lines_at(walk: Walk, step: tl.tensor, AT_EDGE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The keys or rows of one step."""
    if AT_EDGE:
        tile = walk.first_tile + step
        tile = tl.where(tile < walk.first_inner, tile, tile + walk.inner_tiles)
    else:
        tile = walk.first_inner + step
    return tile * BLOCK + tl.arange(0, BLOCK)
