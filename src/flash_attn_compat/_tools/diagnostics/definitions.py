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
    keys, values = _values(call.k, call.k_scale), _values(call.v, call.v_scale)
    kv = torch.arange(call.heads) * call.heads_k // call.heads
    for b in range(call.batch):
        rows, columns = _query_places(call, b), _key_places(call, b)
        q, k, v = call.q[rows].transpose(0, 1), keys[columns].transpose(0, 1)[kv], values[columns].transpose(0, 1)[kv]
        i, j = torch.arange(q.shape[1])[:, None], torch.arange(k.shape[1])
        diagonal = i + len(j) - len(i)

        scores = q @ k.mT if call.qv is None else q @ k.mT + call.qv[rows].transpose(0, 1) @ v.mT
        scores = scores * call.softmax_scale * (1 if call.qk_descale is None else call.qk_descale[b, kv, None, None])
        if call.softcap:
            scores = call.softcap * (scores / call.softcap).tanh()
        if call.alibi_slopes is not None:
            scores = scores - call.alibi_slopes[:, None, None] * (diagonal - j).abs()

        seen = (call.window_left < 0) | (j >= diagonal - call.window_left)
        seen = seen & ((call.window_right < 0) | (j <= diagonal + call.window_right))
        if call.attention_chunk:
            seen = seen & (j // call.attention_chunk == diagonal // call.attention_chunk)
        if call.block_mask is not None:
            seen = seen & call.block_mask[b, kv][:, i // call.block_q, j // call.block_k]
        if call.block_indices is not None:
            seen = seen & (call.block_indices[rows][:, kv, :, None] == j // call.block_k).any(2).transpose(0, 1)

        weights = scores.exp() * seen  # the scores are too small to overflow
        total = weights.sum(-1) + (0 if call.s_aux is None else call.s_aux.exp()[:, None])
        weights = weights / total.where(total > 0, 1)[..., None]
        if keep is not None:
            weights = weights * keep[b, :, : len(i), : len(j)] / (1 - call.dropout_p)
        mixed = weights @ v * (1 if call.v_descale is None else call.v_descale[b, kv, None, None])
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
    if call.cu_seqlens_q is not None:
        return (slice(*call.cu_seqlens_q[b : b + 2].tolist()),)
    return b, slice(None if call.seqused_q is None else int(call.seqused_q[b]))


def _key_places(call: Request, b: int) -> tuple[Any, ...]:
    if call.cu_seqlens_k is not None:
        return (slice(*call.cu_seqlens_k[b : b + 2].tolist()),)
    row = b if call.cache_batch_idx is None else int(call.cache_batch_idx[b])
    first = 0 if call.cache_leftpad is None else int(call.cache_leftpad[b])
    slots = torch.arange(first, call.capacity if call.seqused_k is None else int(call.seqused_k[b]))
    if call.block_table is None:
        return row, slots
    return call.block_table[row, slots // call.page_size], slots % call.page_size
