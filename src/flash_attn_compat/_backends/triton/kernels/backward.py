"""The backward pass, with a kernel for each gradient. Every sum has a fixed order, which makes it deterministic."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .grids import Grid, find_cells
from .scores import INFINITY, Rows, Rules, describe_rows, exponential, is_kept, is_visible, scale_of, score
from .sequences import Batch, Sequence, find_keys, find_rows, locate, place_keys, place_rows
from .tensors import Tokens, load_column, load_tile, own_part, store_tile, unpack
from .walks import Visits, own_steps, take_step, walk_keys, walk_rows


class Operands(NamedTuple):
    q: Any  # this and the next three are Tokens
    k: Any
    v: Any
    dout: Any
    # `query_gradients` writes each row's Note for the other kernels: (field, key head, blocks of rows in order).
    notes: Any
    blocks: Any  # it is packed
    block: tl.constexpr  # rows. A sequence starts a new block, so that a tile's notes are read whole and aligned


class Note(NamedTuple):
    """What a row's weights and their gradients need, beside its scores."""

    lse: Any  # in the scores' unit. A row that saw no key has +inf, which makes its weights zero
    delta: Any  # out . dout
    share: Any  # with a bias: a factor of the weights, since adding to a huge LSE does not change it


class KeyGradients(NamedTuple):
    """Two Tokens. Those of split rows are in fp32."""

    dk: Any
    dv: Any


@triton.jit
def query_gradients(
    x: Operands,
    out: Tokens,
    lse: Tokens,
    dq: Tokens,
    batch: Batch,
    rules: Rules,
    visits: Visits,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    sequence, first_row = find_rows(batch, ROWS)
    if first_row >= sequence.q.span * batch.group:
        return
    lines = first_row + tl.arange(0, ROWS)
    in_use = place_rows(batch, sequence, lines, lines < sequence.q.length * batch.group)
    q, dout, row_lse = load_tile(x.q, in_use), load_tile(x.dout, in_use), load_column(lse, in_use)
    delta = tl.sum(load_tile(out, in_use).to(tl.float32) * dout.to(tl.float32), 1)
    note = Note(tl.where(row_lse == -INFINITY, INFINITY, row_lse * rules.unit), delta, tl.full((ROWS,), 1, tl.float32))
    notes, field = _find_notes(x, batch, sequence, lines)
    tl.store(notes, note.lse, mask=in_use.mask)
    tl.store(notes + field, delta, mask=in_use.mask)
    rows = describe_rows(batch, rules, sequence, lines)
    scale = scale_of(rules, sequence)

    total, weight = tl.zeros((ROWS, dq.padded), tl.float32), tl.zeros((ROWS,), tl.float32)
    walk = walk_keys(batch, rules, visits, sequence, first_row, ROWS, KEYS)
    for AT_EDGE in tl.static_range(2):
        start, stop = own_steps(walk, AT_EDGE)
        for step in range(start, stop):
            first_key, keys, readable = take_step(walk, visits, step, AT_EDGE, KEYS)
            at = place_keys(batch, sequence, keys, readable)
            k, v = load_tile(x.k, at), load_tile(x.v, at)
            found = _through_softmax(rules, rows, note, first_key, q, k, dout, v, scale, AT_EDGE, 1, PRECISION)
            total = tl.dot(found.dproducts.to(k.dtype), k, total, input_precision=PRECISION)
            if rules.bias is not None:
                weight += tl.sum(found.weights, 1)
    if rules.bias is not None:
        share = 1 / tl.maximum(weight, 1.0)
        tl.store(notes + 2 * field, share, mask=in_use.mask)
        total *= share[:, None]

    target = place_rows(batch, sequence, lines, lines < sequence.q.span * batch.group)
    store_tile(dq, target, tl.where(in_use.mask[:, None], total * scale, 0.0))


@triton.jit
def key_gradients(
    x: Operands,
    whole: KeyGradients,
    parts: KeyGradients,
    batch: Batch,
    rules: Rules,
    visits: Visits,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The tiles of scores are transposed here, so that they stay in registers as the left operand."""
    sequence, first_key = find_keys(batch, KEYS)
    if first_key >= sequence.k.span:
        return
    keys = first_key + tl.arange(0, KEYS)
    in_use = place_keys(batch, sequence, keys, keys < sequence.k.length)
    k, v = load_tile(x.k, in_use), load_tile(x.v, in_use)
    scale = scale_of(rules, sequence)

    dk = tl.zeros((KEYS, whole.dk.padded), tl.float32)
    dv = tl.zeros((KEYS, whole.dv.padded), tl.float32)
    walk = walk_rows(batch, rules, visits, sequence, first_key, ROWS, KEYS)
    for AT_EDGE in tl.static_range(2):
        start, stop = own_steps(walk, AT_EDGE)
        for step in range(start, stop):
            _, lines, readable = take_step(walk, visits, step, AT_EDGE, ROWS)
            at = place_rows(batch, sequence, lines, readable)
            q, dout = load_tile(x.q, at), load_tile(x.dout, at)
            noted = lines < tl.cdiv(walk.end, ROWS) * ROWS if AT_EDGE else readable
            note = _load_note(x, batch, rules, sequence, lines, noted)
            rows = describe_rows(batch, rules, sequence, lines)
            found = _through_softmax(rules, rows, note, first_key, k, q, v, dout, scale, AT_EDGE, 0, PRECISION)
            dv = tl.dot(found.surviving.to(q.dtype), dout, dv, input_precision=PRECISION)
            dk = tl.dot(found.dproducts.to(q.dtype), q, dk, input_precision=PRECISION)

    dk, dv = tl.where(in_use.mask[:, None], dk * scale, 0.0), tl.where(in_use.mask[:, None], dv * rules.survivor, 0.0)
    target = place_keys(batch, sequence, keys, keys < sequence.k.span)
    if tl.num_programs(1) == 1:
        store_tile(whole.dk, target, dk)
        store_tile(whole.dv, target, dv)
    else:
        store_tile(parts.dk, own_part(target), dk)
        store_tile(parts.dv, own_part(target), dv)


class Counts(NamedTuple):
    """Along the axes of the scores. They are packed."""

    sequences: Any
    heads: Any
    query_tiles: Any
    key_tiles: Any


@triton.jit
def bias_gradients(
    x: Operands,
    dbias: Grid,
    own: Counts,  # of dbias
    summed: Counts,  # along each axis, one of the two is 1
    batch: Batch,
    rules: Rules,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program has one tile of the gradient, and visits every tile of scores to which the bias was broadcast."""
    place = _unravel(tl.program_id(0), own)
    total = tl.zeros((ROWS, KEYS), tl.float32)
    for step in range(unpack(summed[0]) * unpack(summed[1]) * unpack(summed[2]) * unpack(summed[3])):
        term = _unravel(step, summed)
        sequence, lines = _find_head(batch, place[0] + term[0], place[1] + term[1], place[2] + term[2], ROWS)
        rows, first_key = describe_rows(batch, rules, sequence, lines), (place[3] + term[3]) * KEYS
        if tl.max(is_visible(rules, rows, first_key, KEYS, 1).to(tl.int32)) != 0:
            keys = first_key + tl.arange(0, KEYS)
            at_q = place_rows(batch, sequence, lines, lines < sequence.q.length * batch.group)
            at_k = place_keys(batch, sequence, keys, keys < sequence.k.length)
            q, dout, k, v = load_tile(x.q, at_q), load_tile(x.dout, at_q), load_tile(x.k, at_k), load_tile(x.v, at_k)
            note, scale = _load_note(x, batch, rules, sequence, lines, at_q.mask), scale_of(rules, sequence)
            total += _through_softmax(rules, rows, note, first_key, q, k, dout, v, scale, True, 1, PRECISION).dscores

    sequence, lines = _find_head(batch, place[0], place[1], place[2], ROWS)
    columns = place[3] * KEYS + tl.arange(0, KEYS)[None, :]
    if not dbias.by_key:
        total = tl.sum(total, 1, keep_dims=True)
    if not dbias.by_query:
        total = tl.sum(total, 0, keep_dims=True)
        sequence, lines = _find_head(batch, place[0], place[1], place[2], 1)
    pointers, exists = find_cells(dbias, describe_rows(batch, rules, sequence, lines).lines, columns, 1)
    tl.store(pointers, total.to(dbias.base.dtype.element_ty), mask=exists)


@triton.jit
def _unravel(index: tl.tensor, counts: Counts) -> Counts:
    key_tile, index = index % unpack(counts.key_tiles), index // unpack(counts.key_tiles)
    query_tile, index = index % unpack(counts.query_tiles), index // unpack(counts.query_tiles)
    return Counts(index // unpack(counts.heads), index % unpack(counts.heads), query_tile, key_tile)


@triton.jit
def _find_head(
    batch: Batch, number: tl.tensor, head: tl.tensor, tile: tl.tensor, QUERIES: tl.constexpr
) -> tuple[Sequence, tl.tensor]:
    """The rows of one head's tile of queries."""
    queries = tile * QUERIES + tl.arange(0, QUERIES)
    return locate(batch, number, head // batch.group), queries * batch.group + head % batch.group


@triton.jit
def _find_notes(x: Operands, batch: Batch, sequence: Sequence, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of the rows' first field, and the distance to the next."""
    before = (sequence.q.row * unpack(batch.tokens_q) + sequence.q.start) * batch.group
    blocks = unpack(x.blocks).to(tl.int64)
    first = (sequence.head_k * blocks + before // x.block + sequence.number) * x.block
    return x.notes + first + rows, unpack(batch.heads_k) * blocks * x.block


@triton.jit
def _load_note(x: Operands, batch: Batch, rules: Rules, sequence: Sequence, rows: tl.tensor, mask: tl.tensor) -> Note:
    notes, field = _find_notes(x, batch, sequence, rows)
    share = 0 if rules.bias is None else tl.load(notes + 2 * field, mask=mask)
    return Note(tl.load(notes, mask=mask), tl.load(notes + field, mask=mask), share)


class Softmax(NamedTuple):
    weights: Any
    surviving: Any  # the weights after dropout
    dscores: Any
    dproducts: Any  # the gradient of the scaled products


@triton.jit
def _through_softmax(
    rules: Rules,
    rows: Rows,
    note: Note,
    first_key: tl.tensor,
    left: tl.tensor,  # q and k, in the order of the tile's axes
    right: tl.tensor,
    second_left: tl.tensor,  # dout and v, likewise
    second_right: tl.tensor,
    scale: tl.tensor,
    AT_EDGE: tl.constexpr,
    KEY_AXIS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Softmax:
    products = tl.dot(left, tl.trans(right), input_precision=PRECISION)
    dweights = tl.dot(second_left, tl.trans(second_right), input_precision=PRECISION)
    KEYS: tl.constexpr = products.shape[KEY_AXIS]
    scores, slope = score(rules, rows, first_key, products, scale, KEY_AXIS)
    # The LSE was rounded, so a huge score can exceed it by enough to overflow.
    weights = exponential(tl.minimum(scores - tl.expand_dims(note.lse, KEY_AXIS), 0.0), rules.unit)
    if rules.bias is not None:
        weights *= tl.expand_dims(note.share, KEY_AXIS)
    surviving = weights
    if rules.seed is not None:
        kept = is_kept(rules, rows, first_key, KEYS, KEY_AXIS)
        surviving, dweights = tl.where(kept, weights, 0.0), tl.where(kept, dweights * rules.survivor, 0.0)
    dscores = weights * (dweights - tl.expand_dims(note.delta, KEY_AXIS))
    dproducts = dscores * slope
    if AT_EDGE:
        visible = is_visible(rules, rows, first_key, KEYS, KEY_AXIS)
        weights, surviving = tl.where(visible, weights, 0.0), tl.where(visible, surviving, 0.0)
        dscores, dproducts = tl.where(visible, dscores, 0.0), tl.where(visible, dproducts, 0.0)
    return Softmax(weights, surviving, dscores, dproducts)
