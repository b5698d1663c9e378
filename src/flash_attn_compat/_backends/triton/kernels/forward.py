"""The forward pass: an online softmax over one tile of rows, and the merge of its parts where the keys were split."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .scores import INFINITY, LOG2_E, Rules, describe_rows, is_kept, is_visible, scale_of, score
from .sequences import Batch, find_rows, place_keys, place_rows
from .stored import Scale, load_values, multiply_keys
from .tensors import Place, Table, Tokens, addresses, entry, load_column, load_tile, store_column, store_tile, unpack
from .walks import count_steps, lines_at, walk_keys


class Results(NamedTuple):
    """Two Tokens. Those of split keys are in fp32, and have `head * splits + split` for a head."""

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
    sinks: tl.tensor,
    whole: Results,
    parts: Results,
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
    queries = load_tile(q, in_use)
    if qv is not None:
        second_queries = load_tile(qv, in_use)
    rows = describe_rows(batch, rules, sequence, lines)
    scale = scale_of(rules, sequence)

    top = tl.full((ROWS,), -INFINITY, tl.float32)
    if sinks is not None:  # one more key, with no value, which the first split takes
        top = tl.where(tl.program_id(1) == 0, tl.load(sinks + in_use.head).to(tl.float32) * LOG2_E, top)
    total = tl.where(top == -INFINITY, 0.0, 1.0)
    out = tl.zeros((ROWS, whole.out.padded), tl.float32)

    walk = walk_keys(batch, rules, sequence, first_row, ROWS, KEYS)
    for AT_EDGE in tl.static_range(2):
        for step in range(count_steps(walk, AT_EDGE)):
            keys = lines_at(walk, step, AT_EDGE, KEYS)
            at = place_keys(batch, sequence, keys, walk.first, walk.end)
            products = multiply_keys(queries, k, k_scale, at, PRECISION)
            if qv is not None:
                products += multiply_keys(second_queries, v, v_scale, at, PRECISION)
            scores = score(rules, rows, keys, products, scale, 1)[0]
            if AT_EDGE:
                scores = tl.where(is_visible(rows, keys, 1), scores, -INFINITY)

            new_top = tl.maximum(top, tl.max(scores, 1))
            shift = _finite(new_top)
            weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(top - shift)
            top, total = new_top, total * decay + tl.sum(weights, 1)
            if rules.seed is not None:
                weights = tl.where(is_kept(rules, rows, keys, 1), weights, 0.0)
            values = load_values(v, v_scale, at).to(queries.dtype)
            out = tl.dot(weights.to(queries.dtype), values, out * decay[:, None], input_precision=PRECISION)

    factor = rules.survivor
    if v_descale is not None:
        factor *= tl.load(entry(v_descale, sequence.number, sequence.head_k)).to(tl.float32)
    empty = (total == 0) | ~in_use.mask
    total = tl.where(empty, 1.0, total)
    out = tl.where(empty[:, None], 0.0, out * (factor / total)[:, None])
    lse = tl.where(empty, -INFINITY, (top + tl.log2(total)) / LOG2_E)

    target = place_rows(batch, sequence, lines, 0, sequence.q.span * batch.group)
    if tl.num_programs(1) == 1:
        store_tile(whole.out, target, out)
        store_column(whole.lse, target, lse)
    else:
        part = Place(target.row, target.token, target.head * tl.num_programs(1) + tl.program_id(1), target.mask)
        store_tile(parts.out, part, out)
        store_column(parts.lse, part, lse)


@triton.jit(do_not_specialize=["splits"])
def merge(whole: Results, parts: Results, batch: Batch, splits: tl.tensor, MAX_SPLITS: tl.constexpr) -> None:
    """One head of one query, from its parts."""
    heads, tokens = unpack(batch.heads_k) * batch.group, unpack(batch.tokens_q)
    head, query = tl.program_id(0) % heads, tl.program_id(0) // heads
    row, token = query // tokens, query % tokens
    split = tl.arange(0, MAX_SPLITS)
    at = Place(row, token, head * splits + split, split < splits)
    logits = tl.where(at.mask, load_column(parts.lse, at), -INFINITY)
    top = tl.max(logits, 0)
    weights = tl.exp(logits - _finite(top))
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
