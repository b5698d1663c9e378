"""Attention as one expression of standard operators, for ONNX export and for derivatives of any order.

No length is read on the host, so a trace of it holds for other lengths. In exchange, memory is quadratic in the
tokens of a row, and a packed batch is a single row. Axes: (row, head, query, key).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.attention import dropout
from ..._core.attention.masking import allowed_by_tensors, entries, visible_keys
from ..._core.attention.quantization import decode
from ..._core.attention.request import Request, Result


class Tokens(NamedTuple):
    """Each is (row, token)."""

    sequence: Tensor
    position: Tensor  # in the sequence
    used: Tensor  # false for padding


def attention(request: Request) -> Result:
    q, k, v = (
        request.q,
        _read(request, request.k, request.storage.k_scale),
        _read(request, request.v, request.storage.v_scale),
    )
    queries, seqlens_q = _locate(q, request.layout.cu_seqlens_q, request.layout.seqused_q, None)
    keys, seqlens_k = _locate(k, request.layout.cu_seqlens_k, request.layout.seqused_k, request.layout.cache_leftpad)
    if q.dim() != k.dim():
        queries, keys = (Tokens(*(x.reshape(1, -1) for x in tokens)) for tokens in (queries, keys))
    diagonal = queries.position + (seqlens_k - seqlens_q)[queries.sequence]
    visible = _visible(request, queries, keys, diagonal, seqlens_k[queries.sequence])

    keys = keys._replace(used=visible.any(2).any(1))
    q, k, v = (_heads_first(request, x, tokens) for x, tokens in ((q, queries), (k, keys), (v, keys)))
    scores = q @ k.transpose(2, 3)
    if request.qv is not None:
        scores = scores + _heads_first(request, request.qv, queries) @ v.transpose(2, 3)
    scores = scores * request.scores.softmax_scale
    if request.storage.qk_descale is not None:
        scores = scores * _per_query(request, request.storage.qk_descale, queries)
    if request.scores.softcap:
        scores = (scores / request.scores.softcap).tanh() * request.scores.softcap
    if request.scores.alibi_slopes is not None:
        distance = (diagonal[:, None, :, None] - keys.position[:, None, None]).abs()
        scores = scores - _per_query(request, request.scores.alibi_slopes.expand(request.batch, -1), queries) * distance
    if (bias := request.scores.attn_bias) is not None:
        scores = scores + entries(bias, *_positions(queries, keys)).to(scores.dtype)
    scores = scores.masked_fill(~visible, -torch.inf)
    empty = ~visible.any(3, keepdim=True)
    if request.scores.s_aux is not None:  # a sink is one more key, with no value
        sinks = request.scores.s_aux.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], 3)
        empty = empty & (~queries.used[:, None, :, None] | (sinks == -torch.inf))

    scores = scores.masked_fill(empty, 0)  # so that the derivatives of these rows are zero and not NaN
    weights = scores.softmax(3).masked_fill(empty, 0)
    weights = weights if request.scores.s_aux is None else weights[..., :-1]
    if request.scores.seed is not None and request.scores.dropout_p:
        sequence, query, key = _positions(queries, keys)
        heads = torch.arange(request.heads, device=q.device)[:, None, None]
        kept = dropout.kept(request.scores.seed, request.scores.dropout_p, sequence, heads, query, key)
        weights = weights * kept / (1 - request.scores.dropout_p)
    out = (weights @ v).masked_fill(empty, 0)
    if request.storage.v_descale is not None:
        out = out * _per_query(request, request.storage.v_descale, queries)

    out = out.transpose(1, 2).reshape(request.out_shape).to(request.q.dtype).contiguous()
    if not request.options.needs_lse:
        return Result(out, None)
    lse = scores.logsumexp(3, keepdim=True).masked_fill(empty, -torch.inf)
    return Result(out, lse.transpose(1, 2).reshape(request.q.shape[:-1]).transpose(-1, -2).contiguous())


def _read(request: Request, stored: Tensor, scale: Tensor | None) -> Tensor:
    """Keys or values, packed or with one row for each sequence."""
    x = stored if scale is None else decode(stored, scale, request.compute_dtype)
    rows = slice(request.batch) if request.layout.cache_batch_idx is None else request.layout.cache_batch_idx
    if request.layout.block_table is not None:
        return x[request.layout.block_table[rows].clamp(0, x.shape[0] - 1)].flatten(1, 2)
    return x[rows] if request.layout.from_cache or request.layout.cache_batch_idx is not None else x


def _locate(x: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None, pads: Tensor | None) -> tuple[Tokens, Tensor]:
    """Where the tokens of x lie, and the length of each sequence."""
    slot = torch.arange(x.shape[-3], device=x.device)[None]
    if cu_seqlens is not None and x.dim() == 3:
        sequence = (slot[..., None] >= cu_seqlens[1:-1]).sum(2)  # ONNX has no searchsorted
        position = slot - cu_seqlens[sequence]
    else:
        sequence = torch.arange(x.shape[0], device=x.device)[:, None] + torch.zeros_like(slot)
        position = slot + torch.zeros_like(sequence)
    if seqused is not None:
        lengths = seqused.long()
    elif cu_seqlens is not None:
        lengths = (cu_seqlens[1:] - cu_seqlens[:-1]).long()
    else:
        lengths = torch.ones_like(sequence).sum(1)
    if pads is not None:
        position, lengths = position - pads[sequence], lengths - pads
    lengths = torch.nn.functional.pad(lengths, (0, 1))  # for the padding of a batch that has no sequence
    return Tokens(sequence, position, (position >= 0) & (position < lengths[sequence])), lengths


def _positions(queries: Tokens, keys: Tokens) -> tuple[Tensor, Tensor, Tensor]:
    """The sequence, the query and the key of each score."""
    return queries.sequence[:, None, :, None], queries.position[:, None, :, None], keys.position[:, None, None]


def _visible(request: Request, queries: Tokens, keys: Tokens, diagonal: Tensor, seqlen_k: Tensor) -> Tensor:
    first, end = (x[:, None, :, None] for x in visible_keys(request, diagonal, seqlen_k))
    (sequence, query, key), used = _positions(queries, keys), queries.used[:, None, :, None]
    if (ranges := request.mask.key_ranges) is not None:
        ranges = ranges.expand(*request.q.shape[:-2], 2).reshape(*query.shape[:3], 2)
        first, end = first.maximum(ranges[..., :1]), end.minimum(ranges[..., 1:])
    visible = used & (sequence == keys.sequence[:, None, None]) & (key >= first) & (key < end)
    visible = visible & allowed_by_tensors(request, sequence, query, key, diagonal[:, None, :, None])
    if (mask := request.mask.block_mask) is not None:
        heads = torch.arange(request.heads, device=mask.device)[:, None, None] * mask.shape[1] // request.heads
        rows = (query // request.mask.block_q).clamp(max=mask.shape[2] - 1)
        columns = (key // request.mask.block_k).clamp(0, mask.shape[3] - 1)
        visible = visible & (mask[sequence % mask.shape[0], heads, rows, columns] != 0)
    if request.mask.block_indices is not None:
        chosen = _heads_first(request, request.mask.block_indices, queries)
        visible = visible & (chosen[..., None] == key[..., None, :] // request.mask.block_k).any(3)
    return visible


def _heads_first(request: Request, x: Tensor, tokens: Tokens) -> Tensor:
    """(row, query head, token, channel). Tokens that take no part are zeroed, because they may hold NaN."""
    x = x.reshape(*tokens.used.shape, *x.shape[-2:]).masked_fill(~tokens.used[..., None, None], 0).transpose(1, 2)
    return _for_each_head(request, x.to(request.compute_dtype) if x.is_floating_point() else x)


def _per_query(request: Request, x: Tensor, queries: Tokens) -> Tensor:
    """From (sequence, head) to (row, query head, query, 1)."""
    return _for_each_head(request, x[queries.sequence].transpose(1, 2)[..., None].to(request.compute_dtype))


def _for_each_head(request: Request, x: Tensor) -> Tensor:
    return x[:, :, None].expand(-1, -1, request.heads // x.shape[1], -1, -1).flatten(1, 2)
