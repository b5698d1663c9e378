"""Masks that no operator has built in, passed to npu_fusion_attention as explicit tensors of bounded size.

A tile is a run of one sequence's queries, with the keys that they may see gathered next to them. One call takes a batch
of tiles. Axes: n (tile), h (head), q (query), k (key) and d (channel).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..._core.attention.indexing import take
from ..._core.attention.masking import visible_keys
from ..._core.attention.request import Gradients, Request
from ..._core.attention.sequences import key_slots
from ..._core.attention.transfers import upload
from . import operators
from .tokens import Batch, Rows, Saved, flat, longest, read_keys, spread

_CALL_BYTES = 2**28  # of gathered keys, masks and biases
_HEIGHT = 256


class _Tiles(NamedTuple):
    """Columns of a table with one row a tile."""

    sequence: Tensor
    q_row: Tensor
    q_start: Tensor
    seqlen_q: Tensor
    k_row: Tensor
    k_start: Tensor
    seqlen_k: Tensor
    first_query: Tensor
    first_key: Tensor
    gap_start: Tensor  # keys from here on are skipped, since another operator takes them
    gap_length: Tensor
    width: Tensor  # the number of keys


class _Call(NamedTuple):
    tokens: Tensor  # (n, q) rows of the flat q. Padding points one past the last
    keys: tuple[Any, ...]  # an index into (row, slot, head) of k that gives (n, h, k)
    empty: Tensor  # (n, q, h or 1) rows that see no key
    qkv: tuple[Tensor, Tensor, Tensor]
    scale: float
    options: dict[str, Any]
    stacked: int  # query heads that count as rows of one head


def forward(batch: Batch, edges_only: bool = False) -> Rows:
    """With `edges_only`, the blocks that `whole_blocks` names are left out."""
    request = batch.request
    tokens = request.q.shape[:-2].numel()
    out = request.q.new_zeros(tokens + 1, request.heads, request.head_dim_v)
    lse = request.q.new_full(out.shape[:-1], -torch.inf, dtype=torch.float32)
    for call in _calls(batch, edges_only):
        values, top, total, _ = operators.attend(*call.qkv, "BNSD", call.scale, call.options)
        out[call.tokens] = _tokens_first(values, call.stacked).masked_fill(call.empty[..., None], 0).to(out.dtype)
        lse[call.tokens] = _tokens_first(top + total.log(), call.stacked).masked_fill(call.empty, -torch.inf)
    return Rows(out[:-1], lse[:-1])


def backward(batch: Batch, saved: Saved, edges_only: bool = False) -> Gradients:
    """In fp32, since a key's gradient is a sum over tiles."""
    request = batch.request
    dq = request.q.new_zeros(len(saved.out) + 1, *request.q.shape[-2:], dtype=torch.float32)
    dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (request.k, request.v))
    for call in _calls(batch, edges_only):
        q, k, v = call.qkv
        rows = Saved(*(x[call.tokens.clamp(max=len(x) - 1)] for x in saved)).without(call.empty)
        out, lse, dout = (_heads_first(x, call.stacked) for x in rows)
        grads = operators.gradients(q, k, v, out.to(q.dtype), lse, dout.to(q.dtype), "BNSD", call.scale, call.options)
        unscaled = request.scores.softmax_scale if "pse" in call.options else 1
        dq[call.tokens] = _tokens_first(grads[0], call.stacked).float() * unscaled
        for total, part in (dk, grads[1]), (dv, grads[2]):
            total.index_put_(call.keys[4 - total.dim() :], part.float(), accumulate=True)
    return Gradients(dq[:-1], flat(dk), flat(dv))


def whole_blocks(request: Request, first_query: Tensor, seqlen_q: Tensor, seqlen_k: Tensor) -> tuple[Tensor, Tensor]:
    """The range of key blocks that the window leaves whole for every query of a block of queries."""
    last_query = (first_query + request.mask.block_q).minimum(seqlen_q) - 1
    first, _ = visible_keys(request, last_query + seqlen_k - seqlen_q, seqlen_k)
    _, end = visible_keys(request, first_query + seqlen_k - seqlen_q, seqlen_k)
    round_up = request.mask.block_k - 1
    return (first + round_up) // request.mask.block_k, (end + round_up * (end == seqlen_k)) // request.mask.block_k


def _calls(batch: Batch, edges_only: bool) -> Iterator[_Call]:
    request = batch.request
    # The bytes for one key of a tile: those that are gathered, and those for each query.
    gathered = 8 * request.heads_k * max(request.head_dim, request.head_dim_v)
    per_query = request.heads * (2 if request.scores.alibi_slopes is None else 10)
    if edges_only:
        height = request.mask.block_q
    elif request.mask.block_indices is not None:
        height = 1
    else:
        seqlen_q, seqlen_k = longest(batch.live)
        height = max(1, min(seqlen_q, _HEIGHT, _CALL_BYTES // (per_query * seqlen_k)))
    table = _table(batch, height, edges_only)
    widths, on_device, done = table[-1].tolist(), upload(table, request.q.device), 0
    while done < len(widths):
        count = max(1, _CALL_BYTES // (widths[done] * (gathered + height * per_query)))
        tiles = _Tiles(*on_device[:, done : done + count, None, None, None])
        yield _call(request, tiles, height, widths[done])
        done += count


def _table(batch: Batch, height: int, edges_only: bool) -> Tensor:
    """(column, tile) on the host: the tiles that have keys, widest first."""
    request, live = batch
    run, place = spread(-(-s.seqlen_q // height) for s in live.values())
    columns = torch.tensor([(index, *s) for index, s in live.items()], device="cpu")[run].unbind(1)
    seqlen_q, seqlen_k, first_query = columns[3], columns[6], place * height
    first, _ = visible_keys(request, first_query + seqlen_k - seqlen_q, seqlen_k)
    _, end = visible_keys(request, (first_query + height).minimum(seqlen_q) - 1 + seqlen_k - seqlen_q, seqlen_k)
    gap_start = gap_length = torch.zeros_like(first)
    if edges_only:
        gap_start, gap_end = (x * request.mask.block_k for x in whole_blocks(request, first_query, seqlen_q, seqlen_k))
        gap_length = (gap_end.minimum(seqlen_k) - gap_start).clamp(min=0)
    width = end - first - gap_length
    if request.mask.block_indices is not None:
        block = min(request.mask.block_k, int(seqlen_k.max()))
        width = (width > 0) * request.mask.block_indices.shape[-1] * block
    table = torch.stack([*columns, first_query, first, gap_start, gap_length, width])
    return table[:, width.argsort(descending=True, stable=True)[: int((width > 0).sum())]]


def _call(request: Request, tiles: _Tiles, height: int, width: int) -> _Call:
    """All index tensors here broadcast to (n, h, q, k)."""
    device, total_q = request.q.device, request.q.shape[:-2].numel()
    queries = tiles.first_query + torch.arange(height, device=device)[:, None]
    real = queries < tiles.seqlen_q
    queries = queries.minimum(tiles.seqlen_q - 1)
    tokens = tiles.q_row * request.q.shape[-3] + tiles.q_start + queries
    diagonal = queries + tiles.seqlen_k - tiles.seqlen_q

    keys, wanted = _keys(request, tiles, tokens, width)
    first, end = visible_keys(request, diagonal, tiles.seqlen_k)
    visible = wanted & real & (keys >= first) & (keys < end)
    keys = keys.clamp(min=0).minimum(tiles.seqlen_k - 1)
    seen = visible.any(2)[..., None]
    if request.mask.block_mask is not None:
        visible = visible & _kept(request, tiles, queries, keys)
    if visible.shape[1] > 1:
        visible = _per_head(visible, request.heads)
    empty = ~visible.any(3, keepdim=True)

    # An explicit bias must have the dtype of q, and 16 bits cannot tell distant keys apart.
    dtype = request.q.dtype if request.scores.alibi_slopes is None else torch.float32
    slots = (tiles.k_start + keys)[:, :, 0]
    rows: Any
    rows, slots = key_slots(request, tiles.k_row[:, :, 0].expand_as(slots), slots)
    if request.page_size:
        rows = rows.clamp(0, len(request.k) - 1)  # a page that no query sees may have been freed
    index = torch.broadcast_tensors(rows, slots, torch.arange(request.heads_k, device=device)[:, None])
    k, v = (x.masked_fill_(~seen, 0) for x in read_keys(request, index, dtype))  # unseen keys may hold NaN
    stacked = request.heads // request.heads_k if height == 1 else 1  # a matrix unit needs rows
    q = _heads_first(flat(request.q)[tokens[:, 0, :, 0]], stacked).to(dtype)

    hidden = ~visible
    hidden[..., :1] &= ~empty  # the operator needs a key in every row
    if stacked > 1:
        hidden = hidden.expand(-1, request.heads, -1, -1).reshape(*q.shape[:3], -1)
    scale, options = (
        request.scores.softmax_scale,
        {"atten_mask": hidden.contiguous(), "sparse_mode": operators.FULL_MASK},
    )
    if request.scores.alibi_slopes is not None:
        slopes = request.scores.alibi_slopes.float().expand(request.batch, -1)[tiles.sequence.flatten()]
        bias = -slopes[:, :, None, None] * (diagonal - _per_head(keys, request.heads)).abs().float()
        q, scale, options["pse"] = q * scale, 1.0, bias.reshape(*q.shape[:3], -1)  # the operator scales the bias too
    tokens = tokens.where(real, total_q)[:, 0, :, 0]
    return _Call(tokens, index, rearrange(empty, "n h q 1 -> n q h"), (q, k, v), scale, options, stacked)


def _keys(request: Request, tiles: _Tiles, tokens: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """(n, key head or 1, 1, k): places in the sequence, and which of them are meant."""
    if request.mask.block_indices is None:
        steps = torch.arange(width, device=tokens.device)
        keys = tiles.first_key + steps
        return keys + tiles.gap_length * (keys >= tiles.gap_start), steps < tiles.width
    blocks = (
        flat(request.mask.block_indices)[tokens.flatten()]
        .long()
        .clamp(-1, request.seqlen_k // request.mask.block_k + 1)
    )
    blocks = blocks.float().sort().values.long()  # integers sort on the NPU's slow scalar cores
    new = blocks > torch.nn.functional.pad(blocks, (1, 0), value=-1)[..., :-1]
    keys = blocks[..., None] * request.mask.block_k + torch.arange(width // blocks.shape[-1], device=blocks.device)
    wanted = new[..., None].expand(keys.shape)
    return rearrange(keys, "n h topk k -> n h 1 (topk k)"), rearrange(wanted, "n h topk k -> n h 1 (topk k)")


def _kept(request: Request, tiles: _Tiles, queries: Tensor, keys: Tensor) -> Tensor:
    """block_mask, looked up once for each block of queries that a tile touches, then spread over its queries."""
    mask, device = request.mask.block_mask, keys.device
    assert mask is not None
    first = tiles.first_query // request.mask.block_q
    rows = first + torch.arange((queries.shape[2] - 2) // request.mask.block_q + 2, device=device)[:, None]
    heads = torch.arange(mask.shape[1], device=device)[:, None, None]
    kept = take(
        mask, (tiles.sequence % len(mask), heads, rows.clamp(max=mask.shape[2] - 1), keys // request.mask.block_k)
    )
    by_row = (kept != 0).transpose(1, 2).contiguous()
    row = (queries // request.mask.block_q - first)[:, 0, :, 0]
    return take(by_row, (torch.arange(len(kept), device=device)[:, None], row)).transpose(1, 2)


def _per_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] in (1, heads) else x.repeat_interleave(heads // x.shape[1], 1)


def _heads_first(x: Tensor, stacked: int) -> Tensor:
    return rearrange(x, "n q (h s) ... -> n h (s q) ...", s=stacked)


def _tokens_first(x: Tensor, stacked: int) -> Tensor:
    return rearrange(x, "n h (s q) ... -> n q (h s) ...", s=stacked)
