"""Attention and the gated delta rule straight from their definitions, differentiated by autograd.

The self-test compares every backend with these, `vanilla` included, so they use none of the package's other code.
Their inputs are small, in float64 and on the CPU.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core.attention.request import Request
from ..._core.delta_rule import request as linear


def attention(call: Request, keep: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE. `keep` is (B, H, Sq, Sk), and true where dropout spares a weight."""
    out = call.q.new_zeros(call.out_shape)
    lse = call.q.new_full(call.q.shape[:-1], -torch.inf)
    keys, values = _values(call.k, call.storage.k_scale), _values(call.v, call.storage.v_scale)
    kv = torch.arange(call.heads) * call.heads_k // call.heads
    for b in range(call.batch):
        rows, columns = _query_places(call, b), _key_places(call, b)
        q, k, v = call.q[rows].transpose(0, 1), keys[columns].transpose(0, 1)[kv], values[columns].transpose(0, 1)[kv]
        i, j = torch.arange(q.shape[1])[:, None], torch.arange(k.shape[1])
        diagonal = i + len(j) - len(i)

        scores = q @ k.mT if call.qv is None else q @ k.mT + call.qv[rows].transpose(0, 1) @ v.mT
        scores = (
            scores
            * call.scores.softmax_scale
            * (1 if call.storage.qk_descale is None else call.storage.qk_descale[b, kv, None, None])
        )
        if call.scores.softcap:
            scores = call.scores.softcap * (scores / call.scores.softcap).tanh()
        if call.scores.alibi_slopes is not None:
            scores = scores - call.scores.alibi_slopes[:, None, None] * (diagonal - j).abs()
        if call.scores.attn_bias is not None:
            scores = scores + call.scores.attn_bias[:, i, j]

        seen = (call.mask.window_left < 0) | (j >= diagonal - call.mask.window_left)
        seen = seen & ((call.mask.window_right < 0) | (j <= diagonal + call.mask.window_right))
        if call.mask.attention_chunk:
            seen = seen & (j // call.mask.attention_chunk == diagonal // call.mask.attention_chunk)
        if call.mask.attn_mask is not None:
            seen = seen & call.mask.attn_mask[b][:, i, j]
        if (ranges := call.mask.key_ranges) is not None:
            seen = seen & (j >= ranges[rows][:, :1]) & (j < ranges[rows][:, 1:])
        if call.mask.tree_mask is not None:
            seen = seen & ((j < len(j) - len(i)) | call.mask.tree_mask[b, i, (j - len(j) + len(i)).clamp(min=0)])
        if call.mask.block_mask is not None:
            seen = seen & call.mask.block_mask[b, kv][:, i // call.mask.block_q, j // call.mask.block_k]
        if call.mask.block_indices is not None:
            seen = seen & (call.mask.block_indices[rows][:, kv, :, None] == j // call.mask.block_k).any(2).transpose(
                0, 1
            )

        weights = scores.exp() * seen  # the scores are too small to overflow
        total = weights.sum(-1) + (0 if call.scores.s_aux is None else call.scores.s_aux.exp()[:, None])
        weights = weights / total.where(total > 0, 1)[..., None]
        if keep is not None:
            weights = weights * keep[b, :, : len(i), : len(j)] / (1 - call.scores.dropout_p)
        mixed = weights @ v * (1 if call.storage.v_descale is None else call.storage.v_descale[b, kv, None, None])
        out[rows], lse[rows] = mixed.transpose(0, 1), total.detach().log().T
    return out, lse.transpose(-1, -2)


def delta_rule(call: linear.Request) -> tuple[Tensor, Tensor]:
    """Returns the output and the final state."""
    q, k = (x.repeat_interleave(call.heads // call.heads_k, 2) for x in (call.q, call.k))
    if call.l2norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + linear.L2NORM_EPSILON).sqrt() for x in (q, k))
    tokens = list(zip(*(x.flatten(0, 1).unbind() for x in (q, k, call.v, call.g, call.beta)), strict=True))
    offsets = range(0, len(tokens) + 1, call.seqlen) if call.cu_seqlens is None else call.cu_seqlens.tolist()
    outs, states = [], []
    for n in range(call.sequences):
        state = q.new_zeros(call.state_shape[1:]) if call.initial_state is None else call.initial_state[n]
        for query, key, value, g, beta in tokens[offsets[n] : offsets[n + 1]]:
            state = state * g.exp()[:, None, None]
            state = state + key[..., None] * (beta[:, None, None] * (value[:, None] - key[:, None] @ state))
            outs.append(call.scale * query[:, None] @ state)
        states.append(state)
    return torch.stack(outs).view(call.v.shape), torch.stack(states)


def _values(stored: Tensor, scale: Tensor | None) -> Tensor:
    if stored.dtype == torch.int32:
        nibbles = torch.stack([stored >> 4 * j & 15 for j in range(8)], -1).flatten(-2)
        stored = nibbles - 16 * (nibbles > 7)
    return stored if scale is None else stored.double() * scale


def _query_places(call: Request, b: int) -> tuple[Any, ...]:
    if call.layout.cu_seqlens_q is not None:
        return (slice(*call.layout.cu_seqlens_q[b : b + 2].tolist()),)
    return b, slice(None if call.layout.seqused_q is None else int(call.layout.seqused_q[b]))


def _key_places(call: Request, b: int) -> tuple[Any, ...]:
    if call.layout.cu_seqlens_k is not None:
        return (slice(*call.layout.cu_seqlens_k[b : b + 2].tolist()),)
    row = b if call.layout.cache_batch_idx is None else int(call.layout.cache_batch_idx[b])
    first = 0 if call.layout.cache_leftpad is None else int(call.layout.cache_leftpad[b])
    slots = torch.arange(first, call.capacity if call.layout.seqused_k is None else int(call.layout.seqused_k[b]))
    if call.layout.block_table is None:
        return row, slots
    return call.layout.block_table[row, slots // call.page_size], slots % call.page_size
