"""Masks that no operator has built in, passed to npu_fusion_attention as explicit tensors of bounded size.

A tile is a run of one sequence's queries, with the keys that they may see gathered next to them. One call takes a batch
of tiles. Axes: n (tile), h (head), q (query), k (key) and d (channel).
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..._core.attention.features import has_tensor_masks
from ..._core.attention.masking import visible_keys
from ..._core.attention.request import AnyCall, Gradients, Request
from ..._core.attention.sequences import key_slots
from ..._core.attention.transfers import upload
from . import operators, tile_masks
from .tokens import Batch, Rows, Saved, flat, longest, read_keys, spread

_CALL_BYTES = 2**28  # of gathered keys, masks and biases
_HEIGHT = 256  # of a tile, where that lets it skip keys
_LOWEST_BIAS = torch.finfo(torch.float32).min * (1 - 2**-20)  # the operator gives hidden keys the lowest score of all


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
        sums = None
        if request.scores.attn_bias is not None:  # a huge bias leaves the LSE no digits for the sum of the weights
            _, top, sums, _ = operators.attend(q, k, v, "BNSD", call.scale, call.options)
            lse, sums = top, sums * (lse - (top + sums.log())).clamp(0, 60).exp()
        out, dout = out.to(q.dtype), dout.to(q.dtype)
        grads = operators.gradients(q, k, v, out, lse, dout, "BNSD", call.scale, call.options, sums)
        unscaled = request.scores.softmax_scale if "pse" in call.options else 1
        dq[call.tokens] = _tokens_first(grads[0], call.stacked).float() * unscaled
        for total, part in (dk, grads[1]), (dv, grads[2]):
            total.index_put_(call.keys[4 - total.dim() :], part.float(), accumulate=True)
    return Gradients(dq[:-1], flat(dk), flat(dv))


def cuts_keys(call: AnyCall) -> bool:
    return call.mask.window_left >= 0 or call.mask.window_right >= 0 or call.mask.attention_chunk > 0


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
    gathered = 4 * request.heads_k * (request.head_dim + request.head_dim_v) * (1 if request.qv is None else 2)
    is_plain = request.scores.alibi_slopes is None and not has_tensor_masks(request)
    per_query, mask_rows = request.heads * (2 if is_plain else 12), tile_masks.row_bytes(request)
    if edges_only:
        height = request.mask.block_q
    elif request.mask.block_indices is not None:
        height = 1
    else:
        seqlen_q, seqlen_k = longest(batch.live)
        seqlen_q = min(seqlen_q, _HEIGHT) if cuts_keys(request) else seqlen_q
        height = max(1, min(seqlen_q, _CALL_BYTES // (per_query * seqlen_k + mask_rows)))
    table = _table(batch, height, edges_only)
    widths, on_device, done = table[-1].tolist(), upload(table, request.q.device), 0
    while done < len(widths):
        count = max(1, _CALL_BYTES // (widths[done] * (gathered + height * per_query) + height * mask_rows))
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
    places = tile_masks.Places(tiles.sequence, queries, keys, diagonal)
    allowed, bias = tile_masks.allowed(request, places, tokens), tile_masks.bias(request, places)
    if bias is not None:
        allowed.append(bias != -torch.inf)
    visible = reduce(torch.logical_and, (tile_masks.per_head(x, request.heads) for x in (visible, *allowed)))
    seen = visible.unflatten(1, (min(visible.shape[1], request.heads_k), -1)).flatten(2, 3).any(2)[..., None]
    empty = ~visible.any(3, keepdim=True)

    # A bias must have the dtype of q, and the operator would scale it too. So q takes the scale, which must be exact.
    # Nor are dequantised keys rounded: a row may see too few for their errors to cancel.
    scale = request.scores.softmax_scale
    fits = bias is None or (bias.dtype == request.q.dtype and math.frexp(scale)[0] == 0.5)
    dtype = request.q.dtype if fits and request.storage.k_scale is None else torch.float32
    slots = (tiles.k_start + keys)[:, :, 0]
    rows: Any
    rows, slots = key_slots(request, tiles.k_row[:, :, 0].expand_as(slots), slots)
    if request.page_size:
        rows = rows.clamp(0, len(request.k) - 1)  # a page that no query sees may have been freed
    index = torch.broadcast_tensors(rows, slots, torch.arange(request.heads_k, device=device)[:, None])
    k, v = (x.masked_fill_(~seen, 0) for x in read_keys(request, index, dtype))  # unseen keys may hold NaN
    stacked = request.heads // request.heads_k if height == 1 else 1  # a matrix unit needs rows
    q = flat(request.q)[tokens[:, 0, :, 0]]
    if request.qv is not None:
        q, k = torch.cat([q, flat(request.qv)[tokens[:, 0, :, 0]]], -1), torch.cat([k, v], -1)
    q = _heads_first(q, stacked).to(dtype)

    def for_each_row(x: Tensor) -> Tensor:
        return x.expand(len(q), request.heads, height, width).reshape(*q.shape[:3], width).contiguous()

    hidden = ~visible
    hidden[..., :1] &= ~empty  # the operator needs a key in every row
    hidden = for_each_row(hidden) if stacked > 1 else hidden.contiguous()
    options = {"atten_mask": hidden, "sparse_mode": operators.FULL_MASK}
    if bias is not None:
        bias = bias.to(dtype).masked_fill(~visible, 0)
        options["pse"] = for_each_row(bias.clamp_(min=_LOWEST_BIAS) if dtype == torch.float32 else bias)
        q, scale = q * scale, 1.0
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


def _heads_first(x: Tensor, stacked: int) -> Tensor:
    return rearrange(x, "n q (h s) ... -> n h (s q) ...", s=stacked)


def _tokens_first(x: Tensor, stacked: int) -> Tensor:
    return rearrange(x, "n h (s q) ... -> n q (h s) ...", s=stacked)
