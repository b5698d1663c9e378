"""Adds a case's attn_mask, attn_bias, key_ranges and tree_mask to its call."""

import math

import torch

from . import oracle


def add_masks(call, case, dtype, q_shape):
    batch, heads = len(case.lengths), case.heads[0]
    longest_q, longest_k = (max(side) for side in zip(*case.lengths, strict=True))
    if case.layout != "dense":  # their masks may be larger than any sequence
        longest_q += case.unused_queries + 2 * (case.layout == "varlen")
        longest_k += 3
    full = (batch, heads, longest_q, longest_k)
    found = {}
    if case.attn_mask:
        found["attn_mask"] = _pattern(case.pattern or "random", _shape(case.attn_mask, full))
    if case.attn_bias:
        bias = torch.randn(_shape(case.attn_bias, full)) * 2
        if case.pattern:
            bias = bias.masked_fill(~_pattern(case.pattern, bias.shape), -math.inf)
        found["attn_bias"] = bias.to(getattr(torch, case.bias_dtype) if case.bias_dtype else dtype)
    if case.key_ranges:
        ranges = torch.zeros(*q_shape, 2, dtype=torch.int64 if case.seed % 2 else torch.int32)
        for place, pair in zip(call.q_places, case.lengths, strict=True):
            ranges[place] = _ranges(case.key_ranges, *pair).to(ranges.dtype)
        call.options["key_ranges"] = ranges
    if case.tree:
        call.options["tree_mask"] = torch.stack([_tree(longest_q) for _ in range(batch if case.tree == "each" else 1)])
    for name, x in found.items():
        x = x.mT.contiguous().mT if case.strides == "channel" else x
        call.options[name] = x.expand(full) if case.expanded else x.squeeze(0).squeeze(0) if len(x) == 1 else x

    for b, (seqlen_q, seqlen_k) in enumerate(case.lengths):
        if case.attn_mask:
            call.masks[b] = call.masks[b] & oracle.of_sequence(found["attn_mask"], b, seqlen_q, seqlen_k)
        if case.attn_bias:
            call.masks[b] = call.masks[b] & (oracle.of_sequence(found["attn_bias"], b, seqlen_q, seqlen_k) > -math.inf)
        if case.key_ranges:
            call.masks[b] = call.masks[b] & oracle.within(ranges[call.q_places[b]], seqlen_k)
        if case.tree:
            trees = call.options["tree_mask"]
            call.masks[b] = call.masks[b] & oracle.under_tree(trees[b % len(trees)][:seqlen_q, :seqlen_q], seqlen_k)


def _shape(axes, full):
    return [size if axis in axes else 1 for axis, size in zip("bhqk", full, strict=True)]


def _pattern(name, shape):
    batch, heads, queries, keys = shape
    query, key = torch.arange(queries)[:, None] * keys // max(queries, 1), torch.arange(keys)
    first, end = torch.randint(keys // 2 + 1, (2, batch, heads, 1, 1))
    seen = {
        "random": (torch.rand(shape) < 0.7) & ((torch.rand(batch, heads, queries, 1) < 0.9) | (queries == 1)),
        "padding": (key >= first) & (key < keys - end // 2),
        "documents": (query + first) // (keys // 3 + 1) == (key + first) // (keys // 3 + 1),
        "gap": (key < 3) | (key >= keys - end // 4 - 5),  # as between attention sinks and a window
    }
    return seen[name].expand(shape).clone()


def _ranges(name, seqlen_q, seqlen_k):
    if name == "random":  # in no order, and a third of them empty
        ranges = torch.randint(seqlen_k + 1, (seqlen_q, 2))
        return ranges.sort().values.where(torch.rand(seqlen_q, 1) < 0.4, ranges)
    # Causal, but every other run of 40 tokens sees all of itself, as an image's do.
    end = torch.arange(seqlen_q) + seqlen_k - seqlen_q + 1
    end = end.where(end // 40 % 2 == 0, end // 40 * 40 + 40).clamp(0, seqlen_k)
    return torch.stack([torch.zeros_like(end), end], -1)


def _tree(size):
    """Each token sees itself and its ancestors. The tokens are shuffled, so that some see later ones."""
    seen = torch.eye(size, dtype=torch.bool)
    for token in range(1, size):
        seen[token] |= seen[int(torch.randint(token, ()))]
    order = torch.randperm(size)
    return seen[order][:, order]
