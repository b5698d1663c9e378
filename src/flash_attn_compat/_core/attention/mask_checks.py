"""The dtypes and shapes of masks and biases.

Where the sequences' lengths lie in a tensor, a mask may have any size along them. sequences.py checks that it covers
each sequence.
"""

from typing import Any

import torch

from ..checks import FLOATS, INDICES, check_dtype, check_shape
from .request import AnyCall, Facts, query_axes

_DTYPES = {
    "attn_mask": (torch.bool,),
    "key_ranges": INDICES,
    "tree_mask": (torch.bool,),
    "block_indices": INDICES,
    "block_mask": (torch.bool, torch.int8, torch.uint8),
}


def check(facts: Facts) -> None:
    mask = facts.mask
    indices, blocks = mask.block_indices, mask.block_mask
    if indices is None and blocks is None:
        if mask.block_k:
            raise ValueError("block_size needs block_indices or block_mask, and both are None")
    elif indices is not None and blocks is not None:
        raise ValueError("block_indices and block_mask were both given; pass only one")
    elif not mask.block_k or (blocks is not None and not mask.block_q):
        raise ValueError(f"block_size is None; it is needed with {'block_indices' if blocks is None else 'block_mask'}")
    for field, dtypes in _DTYPES.items():
        if (x := getattr(mask, field)) is not None:
            check_dtype(facts.label(field), x, dtypes)
    if facts.scores.attn_bias is not None:
        check_dtype(facts.label("attn_bias"), facts.scores.attn_bias, FLOATS)


def check_attn_mask(call: AnyCall) -> None:
    _check_broadcasts(call, "attn_mask", call.mask.attn_mask)


def check_attn_bias(call: AnyCall) -> None:
    _check_broadcasts(call, "attn_bias", call.scores.attn_bias)


def check_key_ranges(call: AnyCall) -> None:
    axes: dict[str, Any] = query_axes(call)
    shared = {"batch": (call.batch, 1)} if "batch" in axes else {}
    check_shape("key_ranges", call.mask.key_ranges, **axes | shared, first_and_end=2)


def check_tree_mask(call: AnyCall) -> None:
    tree: Any = call.mask.tree_mask
    size = tree.shape[1] if call.has_padding and len(tree.shape) == 3 else call.seqlen_q
    check_shape("tree_mask", tree, batch=(call.batch, 1), seqlen_q=size, last_keys=size)


def check_block_indices(call: AnyCall) -> None:
    indices = call.mask.block_indices
    check_shape(call.label("block_indices"), indices, **query_axes(call), heads_k=(call.heads_k, 1), topk=None)


def check_block_mask(call: AnyCall) -> None:
    blocks: Any = call.mask.block_mask
    q_blocks = -(-max(call.seqlen_q, call.layout.max_seqlen_q) // call.mask.block_q)
    k_blocks = -(-max(call.seqlen_k, call.layout.max_seqlen_k) // call.mask.block_k)
    if len(blocks.shape) == 4:
        q_blocks = min(q_blocks, blocks.shape[2]) if call.has_padding else q_blocks
        k_blocks = min(k_blocks, blocks.shape[3]) if _keys_vary(call) else k_blocks
    heads = (call.heads, call.heads_k, 1)
    check_shape("block_mask", blocks, batch=(call.batch, 1), heads=heads, q_blocks=q_blocks, k_blocks=k_blocks)


def _check_broadcasts(call: AnyCall, field: str, x: Any) -> None:
    *extra, batch, heads, queries, keys = (1,) * (4 - len(x.shape)) + tuple(x.shape)
    if (
        extra
        or batch not in (1, call.batch)
        or heads not in (1, call.heads)
        or (queries not in (1, call.seqlen_q) and not (queries and call.has_padding))
        or (keys not in (1, call.seqlen_k) and not (keys and _keys_vary(call)))
    ):
        raise ValueError(
            f"{call.label(field)} has shape {tuple(x.shape)}; it must broadcast to "
            f"(batch = {call.batch}, heads = {call.heads}, seqlen_q = {call.seqlen_q}, seqlen_k = {call.seqlen_k})"
        )


def _keys_vary(call: AnyCall) -> bool:
    layout = call.layout
    return layout.cu_seqlens_k is not None or layout.seqused_k is not None or layout.cache_leftpad is not None
