"""The caller's masks and biases, looked up for a batch of tiles. Every index and result broadcasts to (n, h, q, k)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.attention.indexing import take
from ..._core.attention.masking import entry_index
from ..._core.attention.quantization import without_repeats
from ..._core.attention.request import Request


class Places(NamedTuple):
    sequence: Tensor  # (n, 1, 1, 1)
    queries: Tensor  # (n, 1, q, 1) consecutive, but for padding
    keys: Tensor  # (n, key head or 1, 1, k)
    diagonal: Tensor  # the key that each query lines up with


def row_bytes(request: Request) -> int:
    """What one query's rows of the masks and the bias take, however few keys its tile has."""
    given = request.mask.attn_mask, request.scores.attn_bias
    return sum(without_repeats(x)[0, :, 0].nbytes for x in given if x is not None)


def allowed(request: Request, places: Places, tokens: Tensor) -> list[Tensor]:
    """One result for each mask that is given. `tokens` are the queries' rows of the flat q."""
    mask, found = request.mask, []
    if mask.block_mask is not None:
        found.append(_kept(request, mask.block_mask, places))
    if mask.attn_mask is not None:
        found.append(_entries(mask.attn_mask, places, _from_first_key(request)))
    if mask.key_ranges is not None:
        ranges = mask.key_ranges.flatten(0, -2)
        first, end = take(ranges, (tokens % len(ranges),)).unbind(-1)
        found.append((places.keys >= first) & (places.keys < end))
    if mask.tree_mask is not None:
        nodes = places.keys - (places.diagonal - places.queries)[:, :, :1]
        found.append((nodes < 0) | _entries(mask.tree_mask[:, None], places._replace(keys=nodes), False))
    return found


def bias(request: Request, places: Places) -> Tensor | None:
    """ALiBi and attn_bias together, in fp32 or in the dtype of attn_bias."""
    given, slopes = request.scores.attn_bias, request.scores.alibi_slopes
    found = None if given is None else _entries(given, places, _from_first_key(request))
    if slopes is None:
        return found
    slopes = slopes.float().expand(request.batch, -1)[places.sequence.flatten(), :, None, None]
    alibi = -slopes * (places.diagonal - per_head(places.keys, request.heads)).abs().float()
    return alibi if found is None else alibi + per_head(found, request.heads).float()


def per_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] in (1, heads) else x.repeat_interleave(heads // x.shape[1], 1)


def _from_first_key(request: Request) -> bool:
    return request.mask.window_left < 0 and not request.mask.attention_chunk and request.mask.block_indices is None


def _entries(x: Tensor, places: Places, from_first_key: bool) -> Tensor:
    """Whole rows come first, since an NPU is slow to index single elements."""
    x = without_repeats(x)
    *index, keys = entry_index(x, places.sequence, places.queries[:, :, : x.shape[2]], places.keys)
    rows = take(x, tuple(axis[..., 0] for axis in index))
    if from_first_key or x.shape[3] == 1:
        return rows[..., : keys.shape[3]]
    heads = max(rows.shape[1], keys.shape[1])
    return rows.expand(-1, heads, -1, -1).gather(3, per_head(keys, heads).expand(-1, heads, rows.shape[2], -1))


def _kept(request: Request, mask: Tensor, places: Places) -> Tensor:
    """block_mask, looked up once for each block of queries that a tile touches, then spread over its queries."""
    block_q, block_k, device = request.mask.block_q, request.mask.block_k, mask.device
    first = places.queries[:, :, :1] // block_q
    rows = first + torch.arange((places.queries.shape[2] - 2) // block_q + 2, device=device)[:, None]
    by_row = (take(mask, entry_index(mask, places.sequence, rows, places.keys // block_k)) != 0).transpose(1, 2)
    row = (places.queries // block_q - first)[:, 0, :, 0]
    return take(by_row.contiguous(), (torch.arange(len(row), device=device)[:, None], row)).transpose(1, 2)
