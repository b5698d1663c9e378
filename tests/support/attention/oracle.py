"""Attention for one sequence in float64, straight from the definition. It shares no code with the package."""

import math

import torch


def visible(seqlen_q, seqlen_k, causal=False, window=(-1, -1), chunk=0):
    left, right = window[0], 0 if causal else window[1]
    key, diagonal = torch.arange(seqlen_k), torch.arange(seqlen_q)[:, None] + seqlen_k - seqlen_q
    mask = ((key - diagonal >= -left) | (left < 0)) & ((key - diagonal <= right) | (right < 0))
    return mask & (key // chunk == diagonal // chunk) if chunk else mask


def of_sequence(x, sequence, seqlen_q, seqlen_k):
    """One sequence's part of a mask or a bias, which broadcasts to (H, Sq, Sk)."""
    x = x[(None,) * (4 - x.dim())]
    return x[sequence % len(x), :, :seqlen_q, :seqlen_k]


def within(ranges, seqlen_k):
    return (ranges[:, :1] <= torch.arange(seqlen_k)) & (torch.arange(seqlen_k) < ranges[:, 1:])


def under_tree(tree, seqlen_k):
    """The tree's last column is the last key's."""
    return torch.cat([tree.new_ones(len(tree), seqlen_k), tree], 1)[:, len(tree) :]


def rotated(x, cos, sin, interleaved):
    """x (S, H, D), with each pair of channels as a complex number. cos and sin are (S, n)."""
    x, pairs = x.double().clone(), torch.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    product = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(cos.double(), sin.double())[:, None]
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


def attention(q, k, v, mask, scale=None, softcap=0.0, slopes=None, sinks=None, keep=None, bias=None):
    """q (Sq, H, D), k and v (Sk, Hk, D), mask broadcasting to (H, Sq, Sk). Returns out (Sq, H, Dv), lse (H, Sq)."""
    (seqlen_q, heads, head_dim), seqlen_k = q.shape, len(k)
    kv_head = torch.arange(heads) // (heads // k.shape[1])
    q, k, v = (x.double().transpose(0, 1) for x in (q, k[:, kv_head], v[:, kv_head]))
    scores = q @ k.mT * (head_dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        distance = torch.arange(seqlen_q)[:, None] + seqlen_k - seqlen_q - torch.arange(seqlen_k)
        scores = scores - slopes.double()[:, None, None] * distance.abs()
    if bias is not None:
        scores = scores + bias.double()
    extra = torch.full((heads,), -math.inf, dtype=torch.float64) if sinks is None else sinks.double()
    logits = torch.cat([scores.masked_fill(~mask, -math.inf), extra[:, None, None].expand(-1, seqlen_q, 1)], -1)
    top = logits.detach().amax(-1, keepdim=True)
    empty = top == -math.inf
    weights = torch.exp(logits - top.masked_fill(empty, 0))
    total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)
    weights = weights[..., :-1] / total
    out = (weights if keep is None else weights * keep) @ v
    return out.transpose(0, 1), (top + total.log()).squeeze(-1)
