"""From products to scores: the scale, softcap, ALiBi, the bias and the masks, and dropout."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...._core.attention.request import Request
from .grids import Lines, as_grid, find_cells, find_lines, look_up
from .sequences import Batch, Sequence, clamp, divide
from .tensors import as_table, as_vector, entry, pack, static, unpack

LOG2_E = tl.constexpr(math.log2(math.e))
INFINITY = tl.constexpr(math.inf)
# NVIDIA's tanh has 11 bits. Up to this softcap, that moves a score less than rounding q and k to bf16 has.
_MOST_ROUGH_SOFTCAP = 50


class Rules(NamedTuple):
    """The request's options. One that is not in use is None, and compiles to nothing."""

    scale: Any
    qk_descale: Any
    softcap: Any
    slopes: Any
    left: Any  # this and the next two are packed
    right: Any
    chunk: Any
    bias: Any  # this and the next four are Grids
    dense: Any
    blocks: Any
    ranges: Any
    tree: Any
    seed: Any
    threshold: Any  # a weight is dropped if its 24 random bits are below this
    survivor: Any  # what the other weights are multiplied by
    unit: tl.constexpr  # scores are multiplied by it. Base 2 saves a step, but a bias of `finfo.min` would overflow
    rough_tanh: tl.constexpr


def rules_of(request: Request, on_nvidia: bool) -> Rules:
    """`block_indices` must have been turned into flags, with an entry for each key block."""
    mask, scores, is_packed = request.mask, request.scores, request.layout.cu_seqlens_q is not None
    dense, blocks, tree = (
        None if x is None else x.view(torch.uint8) for x in (mask.attn_mask, mask.block_mask, mask.tree_mask)
    )
    chosen = as_grid(blocks, request, (mask.block_q, mask.block_k))
    if mask.block_indices is not None:
        chosen = as_grid(mask.block_indices.transpose(-2, -3), request, (1, mask.block_k), is_packed)
    ranges = None if mask.key_ranges is None else mask.key_ranges.unsqueeze(-3)
    return Rules(
        scale=float(scores.softmax_scale),
        qk_descale=as_table(request.storage.qk_descale),
        softcap=float(scores.softcap) or None,
        slopes=as_table(scores.alibi_slopes),
        left=None if mask.window_left < 0 else pack(mask.window_left),
        right=None if mask.window_right < 0 else pack(mask.window_right),
        chunk=pack(mask.attention_chunk) or None,
        bias=as_grid(scores.attn_bias, request),
        dense=as_grid(dense, request),
        blocks=chosen,
        ranges=as_grid(ranges, request, is_packed=ranges is not None and ranges.dim() == 3),
        tree=as_grid(None if tree is None else tree.unsqueeze(-3), request),
        seed=as_vector(scores.seed) if scores.dropout_p else None,
        threshold=pack(int(scores.dropout_p * 2**24)),
        survivor=1 / (1 - scores.dropout_p),
        unit=LOG2_E if scores.attn_bias is None else static(1.0),
        rough_tanh=static(on_nvidia and request.q.dtype == torch.bfloat16 and scores.softcap <= _MOST_ROUGH_SOFTCAP),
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

    lines: Any
    offset: Any  # a scalar: from a query to its diagonal
    first: Any  # of the visible keys
    end: Any
    slope: Any
    row_hash: Any
    key_seed: Any  # a scalar


@triton.jit
def describe_rows(batch: Batch, rules: Rules, sequence: Sequence, rows: tl.tensor) -> Rows:
    query, member = divide(rows, batch.group)
    first_head = sequence.head_k * batch.group
    head = first_head + member
    lines = Lines(sequence.number, first_head, sequence.q.start, head, query)
    first, end = visible_keys(rules, sequence, query)
    if rules.ranges is not None:
        pairs, exists = find_lines(rules.ranges, lines)
        first = clamp(tl.load(pairs, mask=exists, other=0), first, sequence.k.length)
        end = clamp(tl.load(pairs + rules.ranges.key_stride, mask=exists, other=0), 0, end)
    slope, row_hash, key_seed = 0, 0, 0
    if rules.slopes is not None:
        slope = tl.load(entry(rules.slopes, sequence.number, head)).to(tl.float32) * rules.unit
    if rules.seed is not None:
        row_seed = tl.load(rules.seed.base) + sequence.number
        row_hash = _mix(_mix(_mix(row_seed) + head.to(tl.uint32)) + query.to(tl.uint32))
        key_seed = tl.load(rules.seed.base + rules.seed.stride).to(tl.uint32)
    end = tl.where(query < sequence.q.length, end, 0)
    return Rows(lines, sequence.k.length - sequence.q.length, first, end, slope, row_hash, key_seed)


@triton.jit
def scale_of(rules: Rules, sequence: Sequence) -> tl.tensor:
    scale = rules.scale
    if rules.qk_descale is not None:
        scale *= tl.load(entry(rules.qk_descale, sequence.number, sequence.head_k)).to(tl.float32)
    return scale


@triton.jit
def exponential(scores: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return tl.exp2(scores * (LOG2_E / UNIT))


# The functions below take a tile whose keys lie along KEY_AXIS, from `first_key` on.


@triton.jit
def score(
    rules: Rules, rows: Rows, first_key: tl.tensor, products: tl.tensor, scale: tl.tensor, KEY_AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores before the mask, and the derivative of the softcap."""
    KEYS: tl.constexpr = products.shape[KEY_AXIS]
    if rules.softcap is None:
        scores, slope = products * (scale * rules.unit), 1.0
    else:
        capped = _tanh(products * (scale / rules.softcap), rules.rough_tanh)
        scores, slope = capped * (rules.softcap * rules.unit), tl.fma(-capped, capped, 1.0)
    if rules.slopes is not None:
        distance = tl.expand_dims(rows.lines.query + rows.offset, KEY_AXIS) - _keys(first_key, KEYS, KEY_AXIS)
        scores -= tl.expand_dims(rows.slope, KEY_AXIS) * tl.abs(distance.to(tl.float32))
    if rules.bias is not None:
        scores += look_up(rules.bias, rows.lines, first_key, KEYS, KEY_AXIS).to(tl.float32)
    return scores, slope


@triton.jit
def is_visible(rules: Rules, rows: Rows, first_key: tl.tensor, KEYS: tl.constexpr, KEY_AXIS: tl.constexpr) -> tl.tensor:
    keys = _keys(first_key, KEYS, KEY_AXIS)
    visible = (keys >= tl.expand_dims(rows.first, KEY_AXIS)) & (keys < tl.expand_dims(rows.end, KEY_AXIS))
    if rules.dense is not None:
        visible &= look_up(rules.dense, rows.lines, first_key, KEYS, KEY_AXIS) != 0
    if rules.blocks is not None:
        visible &= look_up(rules.blocks, rows.lines, first_key, KEYS, KEY_AXIS) != 0
    if rules.tree is not None:
        pointers, exists = find_cells(rules.tree, rows.lines, tl.maximum(keys - rows.offset, 0), KEY_AXIS)
        visible &= (keys < rows.offset) | (tl.load(pointers, mask=exists, other=0) != 0)
    return visible


@triton.jit
def is_kept(rules: Rules, rows: Rows, first_key: tl.tensor, KEYS: tl.constexpr, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """Its twin is `dropout.kept`."""
    key_hash = _mix(rows.key_seed + _keys(first_key, KEYS, KEY_AXIS).to(tl.uint32))
    bits = _mix(tl.expand_dims(rows.row_hash, KEY_AXIS) ^ key_hash)
    return (bits >> 8).to(tl.int32) >= unpack(rules.threshold)


@triton.jit
def _keys(first_key: tl.tensor, KEYS: tl.constexpr, KEY_AXIS: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(first_key + tl.arange(0, KEYS), 1 - KEY_AXIS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _tanh(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    if ROUGH:
        found = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # Near zero the exponential form cancels, and a wide softcap would magnify that. The Taylor series serves there.
        square = x * x
        series = tl.fma(tl.fma(tl.fma(square, -17 / 315, 2 / 15), square, -1 / 3), square * x, x)
        found = tl.where(square < 0.04, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
    return found
