"""The backward pass, as two kernels. One program sums each gradient in a fixed order, which makes it deterministic."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .scores import INFINITY, LOG2_E, Rows, Rules, describe_rows, is_kept, is_visible, scale_of, score
from .sequences import Batch, find_keys, find_rows, place_keys, place_rows
from .tensors import Place, Tokens, load_column, load_tile, store_column, store_tile
from .walks import count_steps, lines_at, walk_keys, walk_rows


class Operands(NamedTuple):
    """Six Tokens."""

    q: Any
    k: Any
    v: Any
    dout: Any
    lse: Any
    delta: Any  # out . dout, which `query_gradients` writes and `key_gradients` reads


@triton.jit
def query_gradients(
    x: Operands,
    out: Tokens,
    dq: Tokens,
    batch: Batch,
    rules: Rules,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    sequence, first_row = find_rows(batch, ROWS)
    if first_row >= sequence.q.span * batch.group:
        return
    lines = first_row + tl.arange(0, ROWS)
    in_use = place_rows(batch, sequence, lines, 0, sequence.q.length * batch.group)
    q, dout, lse = load_tile(x.q, in_use), load_tile(x.dout, in_use), _load_lse(x.lse, in_use)
    delta = tl.sum(load_tile(out, in_use).to(tl.float32) * dout.to(tl.float32), 1)
    store_column(x.delta, in_use, delta)
    rows = describe_rows(batch, rules, sequence, lines)
    scale = scale_of(rules, sequence)

    total = tl.zeros((ROWS, dq.padded), tl.float32)
    walk = walk_keys(batch, rules, sequence, first_row, ROWS, KEYS)
    for AT_EDGE in tl.static_range(2):
        for step in range(count_steps(walk, AT_EDGE)):
            keys = lines_at(walk, step, AT_EDGE, KEYS)
            at = place_keys(batch, sequence, keys, walk.first, walk.end)
            k, v = load_tile(x.k, at), load_tile(x.v, at)
            products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            dweights = tl.dot(dout, tl.trans(v), input_precision=PRECISION)
            dscores = _through_softmax(rules, rows, keys, products, dweights, scale, lse, delta, AT_EDGE, 1)[1]
            total = tl.dot(dscores.to(k.dtype), k, total, input_precision=PRECISION)

    target = place_rows(batch, sequence, lines, 0, sequence.q.span * batch.group)
    store_tile(dq, target, tl.where(in_use.mask[:, None], total * scale, 0.0))


@triton.jit
def key_gradients(
    x: Operands,
    dk: Tokens,
    dv: Tokens,
    batch: Batch,
    rules: Rules,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The tiles of scores are transposed here, so that they stay in registers as the left operand."""
    sequence, first_key = find_keys(batch, KEYS)
    if first_key >= sequence.k.span:
        return
    keys = first_key + tl.arange(0, KEYS)
    in_use = place_keys(batch, sequence, keys, 0, sequence.k.length)
    k, v = load_tile(x.k, in_use), load_tile(x.v, in_use)
    scale = scale_of(rules, sequence)

    k_total = tl.zeros((KEYS, dk.padded), tl.float32)
    v_total = tl.zeros((KEYS, dv.padded), tl.float32)
    walk = walk_rows(batch, rules, sequence, first_key, ROWS, KEYS)
    for AT_EDGE in tl.static_range(2):
        for step in range(count_steps(walk, AT_EDGE)):
            lines = lines_at(walk, step, AT_EDGE, ROWS)
            at = place_rows(batch, sequence, lines, walk.first, walk.end)
            q, dout = load_tile(x.q, at), load_tile(x.dout, at)
            lse, delta = _load_lse(x.lse, at), load_column(x.delta, at)
            rows = describe_rows(batch, rules, sequence, lines)
            products = tl.dot(k, tl.trans(q), input_precision=PRECISION)
            dweights = tl.dot(v, tl.trans(dout), input_precision=PRECISION)
            weights, dscores = _through_softmax(rules, rows, keys, products, dweights, scale, lse, delta, AT_EDGE, 0)
            v_total = tl.dot(weights.to(q.dtype), dout, v_total, input_precision=PRECISION)
            k_total = tl.dot(dscores.to(q.dtype), q, k_total, input_precision=PRECISION)

    target = place_keys(batch, sequence, keys, 0, sequence.k.span)
    store_tile(dk, target, tl.where(in_use.mask[:, None], k_total * scale, 0.0))
    store_tile(dv, target, tl.where(in_use.mask[:, None], v_total * rules.survivor, 0.0))


@triton.jit
def _load_lse(lse: Tokens, at: Place) -> tl.tensor:
    """In base 2. A row that saw no key gets +inf, which makes its weights zero."""
    column = load_column(lse, at)
    return tl.where(column == -INFINITY, INFINITY, column * LOG2_E)


@triton.jit
def _through_softmax(
    rules: Rules,
    rows: Rows,
    keys: tl.tensor,
    products: tl.tensor,
    dweights: tl.tensor,
    scale: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    AT_EDGE: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that survive dropout, and the gradients of the scaled products."""
    scores, slope = score(rules, rows, keys, products, scale, KEY_AXIS)
    # The LSE was rounded, so a huge score can exceed it by enough to overflow.
    weights = tl.exp2(tl.minimum(scores - tl.expand_dims(lse, KEY_AXIS), 0.0))
    surviving = weights
    if rules.seed is not None:
        kept = is_kept(rules, rows, keys, KEY_AXIS)
        surviving, dweights = tl.where(kept, weights, 0.0), tl.where(kept, dweights * rules.survivor, 0.0)
    dscores = weights * (dweights - tl.expand_dims(delta, KEY_AXIS)) * slope
    if AT_EDGE:
        visible = is_visible(rows, keys, KEY_AXIS)
        surviving, dscores = tl.where(visible, surviving, 0.0), tl.where(visible, dscores, 0.0)
    return surviving, dscores
