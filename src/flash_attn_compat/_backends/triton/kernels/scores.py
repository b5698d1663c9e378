"""From products to scores: the scale, softcap, ALiBi and the mask, and dropout. Scores are in base 2."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._core.attention.request import Request
from .sequences import Batch, Sequence, clamp
from .tensors import as_table, entry, pack, unpack

LOG2_E = tl.constexpr(math.log2(math.e))
INFINITY = tl.constexpr(math.inf)


class Rules(NamedTuple):
    """The request's options. One that is not in use is None, and compiles to nothing."""

    scale: Any
    qk_descale: Any
    softcap: Any
    slopes: Any
    left: Any  # this and the next two are packed
    right: Any
    chunk: Any
    seed: Any
    threshold: Any  # a weight is dropped if its 24 random bits are below this
    survivor: Any  # what the other weights are multiplied by


def rules_of(request: Request) -> Rules:
    return Rules(
        scale=float(request.scores.softmax_scale),
        qk_descale=None if request.storage.qk_descale is None else as_table(request.storage.qk_descale),
        softcap=float(request.scores.softcap) or None,
        slopes=None if request.scores.alibi_slopes is None else as_table(request.scores.alibi_slopes),
        left=None if request.mask.window_left < 0 else pack(request.mask.window_left),
        right=None if request.mask.window_right < 0 else pack(request.mask.window_right),
        chunk=pack(request.mask.attention_chunk) or None,
        seed=request.scores.seed.contiguous() if request.scores.seed is not None and request.scores.dropout_p else None,
        threshold=pack(int(request.scores.dropout_p * 2**24)),
        survivor=1 / (1 - request.scores.dropout_p),
    )


@triton.jit
def _reach(
    position: tl.tensor, before: tl.tensor, after: tl.tensor, chunk: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = tl.zeros_like(position) + low
    end = tl.zeros_like(position) + high
    if before is not None:
        first = tl.maximum(first, position - unpack(before))
    if after is not None:
        end = tl.minimum(end, position + unpack(after) + 1)
    if chunk is not None:
        # Triton's remainder takes the sign of the dividend.
        chunk_start = tl.where(position < 0, -unpack(chunk), position - position % unpack(chunk))
        first, end = tl.maximum(first, chunk_start), tl.minimum(end, chunk_start + unpack(chunk))
    return clamp(first, low, high), clamp(end, low, high)


@triton.jit
def visible_keys(rules: Rules, sequence: Sequence, query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range [first, end) that a query sees. It must match `masking.visible_keys`."""
    diagonal = query + (sequence.k.length - sequence.q.length)
    return _reach(diagonal, rules.left, rules.right, rules.chunk, 0, sequence.k.length)


@triton.jit
def seeing_queries(rules: Rules, sequence: Sequence, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range [first, end) that sees a key."""
    offset = sequence.k.length - sequence.q.length
    first, end = _reach(key, rules.right, rules.left, rules.chunk, offset, sequence.k.length)
    return first - offset, end - offset


class Rows(NamedTuple):
    """What the scores need to know of each row of a tile. Unused fields are 0."""

    diagonal: Any
    first: Any  # of the visible keys
    end: Any
    slope: Any
    row_hash: Any
    key_seed: Any  # a scalar


@triton.jit
def describe_rows(batch: Batch, rules: Rules, sequence: Sequence, rows: tl.tensor) -> Rows:
    query = rows // batch.group
    head = sequence.head_k * batch.group + rows % batch.group
    first, end = visible_keys(rules, sequence, query)
    slope, row_hash, key_seed = 0, 0, 0
    if rules.slopes is not None:
        slope = tl.load(entry(rules.slopes, sequence.number, head)).to(tl.float32) * LOG2_E
    if rules.seed is not None:
        row_hash = _mix(_mix(_mix(tl.load(rules.seed) + sequence.number) + head.to(tl.uint32)) + query.to(tl.uint32))
        key_seed = tl.load(rules.seed + 1).to(tl.uint32)
    diagonal = query + (sequence.k.length - sequence.q.length)
    return Rows(diagonal, first, tl.where(query < sequence.q.length, end, 0), slope, row_hash, key_seed)


@triton.jit
def scale_of(rules: Rules, sequence: Sequence) -> tl.tensor:
    scale = rules.scale
    if rules.qk_descale is not None:
        scale *= tl.load(entry(rules.qk_descale, sequence.number, sequence.head_k)).to(tl.float32)
    return scale


# In the functions below, KEY_AXIS is the axis of the tile along which the keys lie.


@triton.jit
def score(
    rules: Rules, rows: Rows, keys: tl.tensor, products: tl.tensor, scale: tl.tensor, KEY_AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores before the mask, and the derivative of the softcap."""
    if rules.softcap is None:
        scores, slope = products * (scale * LOG2_E), 1.0
    else:
        capped = _tanh(products * (scale / rules.softcap))
        scores, slope = capped * (rules.softcap * LOG2_E), 1 - capped * capped
    if rules.slopes is not None:
        distance = tl.expand_dims(rows.diagonal, KEY_AXIS) - tl.expand_dims(keys, 1 - KEY_AXIS)
        scores -= tl.expand_dims(rows.slope, KEY_AXIS) * tl.abs(distance.to(tl.float32))
    return scores, slope


@triton.jit
def is_visible(rows: Rows, keys: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    keys = tl.expand_dims(keys, 1 - KEY_AXIS)
    return (keys >= tl.expand_dims(rows.first, KEY_AXIS)) & (keys < tl.expand_dims(rows.end, KEY_AXIS))


@triton.jit
def is_kept(rules: Rules, rows: Rows, keys: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """Its twin is `dropout.kept`."""
    key_hash = _mix(rows.key_seed + keys.to(tl.uint32))
    bits = _mix(tl.expand_dims(rows.row_hash, KEY_AXIS) ^ tl.expand_dims(key_hash, 1 - KEY_AXIS))
    return (bits >> 8).to(tl.int32) >= unpack(rules.threshold)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and a wide softcap would magnify that. The Taylor series serves there."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, -17 / 315, 2 / 15), square, -1 / 3), square * x, x)
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
