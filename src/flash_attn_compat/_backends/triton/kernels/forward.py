"""The forward pass: an online softmax over one tile of rows, and the merge of its parts where the keys were split."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .scores import INFINITY, Rules, describe_rows, exponential, is_kept, is_visible, scale_of, score
from .sequences import Batch, find_rows, place_keys, place_rows
from .stored import Scale, load_values, multiply_keys
from .tensors import (
    Place,
    Table,
    Tokens,
    Vector,
    addresses,
    entry,
    item,
    load_tile,
    own_part,
    store_column,
    store_tile,
    unpack,
)
from .walks import Visits, own_steps, take_step, walk_keys


class Results(NamedTuple):
    """Two Tokens. Those of split keys are in fp32, and their LSE has two channels: the top score and the total."""

    out: Any
    lse: Any


@triton.jit
def attend(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    qv: Tokens,
    k_scale: Scale,
    v_scale: Scale,
    v_descale: Table,
    sinks: Vector,
    whole: Results,
    parts: Results,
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
    queries = load_tile(q, in_use)
    if qv is not None:
        second_queries = load_tile(qv, in_use)
    rows = describe_rows(batch, rules, sequence, lines)
    scale = scale_of(rules, sequence)

    top = tl.full((ROWS,), -INFINITY, tl.float32)
    if sinks is not None:  # one more key, with no value, which the first split takes
        top = tl.where(tl.program_id(1) == 0, item(sinks, in_use.head).to(tl.float32) * rules.unit, top)
    total = tl.where(top == -INFINITY, 0.0, 1.0)
    out = tl.zeros((ROWS, whole.out.padded), tl.float32)

    walk = walk_keys(batch, rules, visits, sequence, first_row, ROWS, KEYS)
    for AT_EDGE in tl.static_range(2):
        start, stop = own_steps(walk, AT_EDGE)
        for step in range(start, stop):
            first_key, keys, readable = take_step(walk, visits, step, AT_EDGE, KEYS)
            at = place_keys(batch, sequence, keys, readable)
            products = multiply_keys(queries, k, k_scale, at, PRECISION)
            if qv is not None:
                products += multiply_keys(second_queries, v, v_scale, at, PRECISION)
            scores = score(rules, rows, first_key, products, scale, 1)[0]
            if AT_EDGE:
                scores = tl.where(is_visible(rules, rows, first_key, KEYS, 1), scores, -INFINITY)

            new_top = tl.maximum(top, tl.max(scores, 1))
            shift = _finite(new_top)
            weights, decay = exponential(scores - shift[:, None], rules.unit), exponential(top - shift, rules.unit)
            top, total = new_top, total * decay + tl.sum(weights, 1)
            if rules.seed is not None:
                weights = tl.where(is_kept(rules, rows, first_key, KEYS, 1), weights, 0.0)
            values = load_values(v, v_scale, at).to(queries.dtype)
            out = tl.dot(weights.to(queries.dtype), values, out * decay[:, None], input_precision=PRECISION)

    factor = rules.survivor
    if v_descale is not None:
        factor *= tl.load(entry(v_descale, sequence.number, sequence.head_k)).to(tl.float32)
    empty = (total == 0) | ~in_use.mask
    top, total = tl.where(empty, -INFINITY, top / rules.unit), tl.where(empty, 1.0, total)
    out = tl.where(empty[:, None], 0.0, out * (factor / total)[:, None])

    target = place_rows(batch, sequence, lines, lines < sequence.q.span * batch.group)
    if tl.num_programs(1) == 1:
        store_tile(whole.out, target, out)
        store_column(whole.lse, target, top + tl.log(total))
    else:
        part = own_part(target)
        store_tile(parts.out, part, out)
        store_column(parts.lse, part, top)
        tl.store(addresses(parts.lse, part) + 1, total, mask=part.mask)


@triton.jit
def merge(
    whole: Results, parts: Results, heads: tl.tensor, tokens: tl.tensor, splits: tl.tensor, MAX_SPLITS: tl.constexpr
) -> None:
    """One head of one query, from its parts. The sizes are packed."""
    head, query = tl.program_id(0) % unpack(heads), tl.program_id(0) // unpack(heads)
    row, token = query // unpack(tokens), query % unpack(tokens)
    split = tl.arange(0, MAX_SPLITS)
    at = Place(row, token, head * unpack(splits) + split, split < unpack(splits))
    tops = tl.load(addresses(parts.lse, at), mask=at.mask, other=-INFINITY)
    top = tl.max(tops, 0)
    weights = tl.exp(tops - _finite(top)) * tl.load(addresses(parts.lse, at) + 1, mask=at.mask, other=0.0)
    total = tl.sum(weights, 0)
    total = tl.where(total == 0, 1.0, total)
    out = tl.sum(load_tile(parts.out, at) * (weights / total)[:, None], 0)

    target = Place(row, token, head, True)
    channel = tl.arange(0, whole.out.padded)
    tl.store(addresses(whole.out, target) + channel, out, mask=channel < whole.out.channels)
    tl.store(addresses(whole.lse, target), top + tl.log(total))


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """What to subtract from the scores. A row that has seen no key would otherwise give NaN."""
    return tl.where(top == -INFINITY, 0.0, top)
