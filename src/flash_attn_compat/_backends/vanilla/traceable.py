"""Attention as one expression of standard operators, for ONNX export and for derivatives of any order.

No length is read on the host, so a trace of it holds for other lengths. In exchange, memory is quadratic in the
tokens of a row, and a packed batch is a single row. Axes: (row, head, query, key).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.attention import dropout
from ..._core.attention.masking import visible_keys
from ..._core.attention.quantization import decode
from ..._core.attention.request import Request, Result


class Tokens(NamedTuple):
    """Each is (row, token)."""

    sequence: Tensor
    position: Tensor  # in the sequence
    used: Tensor  # false for padding


def attention(request: Request) -> Result:
    q, k, v = request.q, _read(request, request.k, request.k_scale), _read(request, request.v, request.v_scale)
    queries, seqlens_q = _locate(q, request.cu_seqlens_q, request.seqused_q, None)
    keys, seqlens_k = _locate(k, request.cu_seqlens_k, request.seqused_k, request.cache_leftpad)
    if q.dim() != k.dim():
        queries, keys = (Tokens(*(x.reshape(1, -1) for x in tokens)) for tokens in (queries, keys))
    diagonal = queries.position + (seqlens_k - seqlens_q)[queries.sequence]
    visible = _visible(request, queries, keys, diagonal, seqlens_k[queries.sequence])

    keys = keys._replace(used=visible.any(2).any(1))
    q, k, v = (_heads_first(request, x, tokens) for x, tokens in ((q, queries), (k, keys), (v, keys)))
    scores = q @ k.transpose(2, 3)
    if request.qv is not None:
        scores = scores + _heads_first(request, request.qv, queries) @ v.transpose(2, 3)
    scores = scores * request.softmax_scale
    if request.qk_descale is not None:
        scores = scores * _per_query(request, request.qk_descale, queries)
    if request.softcap:
        scores = (scores / request.softcap).tanh() * request.softcap
    if request.alibi_slopes is not None:
        distance = (diagonal[:, None, :, None] - keys.position[:, None, None]).abs()
        scores = scores - _per_query(request, request.alibi_slopes.expand(request.batch, -1), queries) * distance
    scores = scores.masked_fill(~visible, -torch.inf)
    empty = ~visible.any(3, keepdim=True)
    if request.s_aux is not None:  # a sink is one more key, with no value
        sinks = request.s_aux.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], 3)
        empty = empty & (~queries.used[:, None, :, None] | (sinks == -torch.inf))

    scores = scores.masked_fill(empty, 0)  # so that the derivatives of these rows are zero and not NaN
    weights = scores.softmax(3).masked_fill(empty, 0)
    weights = weights if request.s_aux is None else weights[..., :-1]
    if request.seed is not None and request.dropout_p:
        sequence, query = (x[:, None, :, None] for x in (queries.sequence, queries.position))
        heads, key = torch.arange(request.heads, device=q.device)[:, None, None], keys.position[:, None, None]
        kept = dropout.kept(request.seed, request.dropout_p, sequence, heads, query, key)
        weights = weights * kept / (1 - request.dropout_p)
    out = (weights @ v).masked_fill(empty, 0)
    if request.v_descale is not None:
        out = out * _per_query(request, request.v_descale, queries)

    out = out.transpose(1, 2).reshape(request.out_shape).to(request.q.dtype).contiguous()
    if not request.needs_lse:
        return Result(out, None)
    lse = scores.logsumexp(3, keepdim=True).masked_fill(empty, -torch.inf)
    return Result(out, lse.transpose(1, 2).reshape(request.q.shape[:-1]).transpose(-1, -2).contiguous())


def _read(request: Request, stored: Tensor, scale: Tensor | None) -> Tensor:
    """Keys or values, packed or with one row for each sequence."""
    x = stored if scale is None else decode(stored, scale, request.compute_dtype)
    rows = slice(request.batch) if request.cache_batch_idx is None else request.cache_batch_idx
    if request.block_table is not None:
        return x[request.block_table[rows].clamp(0, x.shape[0] - 1)].flatten(1, 2)
    return x[rows] if request.from_cache or request.cache_batch_idx is not None else x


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


def _visible(request: Request, queries: Tokens, keys: Tokens, diagonal: Tensor, seqlen_k: Tensor) -> Tensor:
    first, end = (x[:, None, :, None] for x in visible_keys(request, diagonal, seqlen_k))
    sequence, query, used = (x[:, None, :, None] for x in queries)
    key = keys.position[:, None, None]
    visible = used & (sequence == keys.sequence[:, None, None]) & (key >= first) & (key < end)
    if (mask := request.block_mask) is not None:
        heads = torch.arange(request.heads, device=mask.device)[:, None, None] * mask.shape[1] // request.heads
        rows = (query // request.block_q).clamp(max=mask.shape[2] - 1)
        columns = (key // request.block_k).clamp(0, mask.shape[3] - 1)
        visible = visible & (mask[sequence % mask.shape[0], heads, rows, columns] != 0)
    if request.block_indices is not None:
        chosen = _heads_first(request, request.block_indices, queries)
        visible = visible & (chosen[..., None] == key[..., None, :] // request.block_k).any(3)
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
