"""Which keys a query sees. Our CPU, Triton and TileLang kernels each repeat `visible_keys`."""

import torch
from einops import rearrange, repeat
from torch import Tensor

from .request import Request
from .sequences import Sequence


def visible_keys(request: Request, diagonal: Tensor, seqlen_k: int | Tensor) -> tuple[Tensor, Tensor]:
    """The range [first, end) of keys for the queries with `diagonal = i + seqlen_k - seqlen_q`."""
    first = torch.zeros_like(diagonal)
    end = first + seqlen_k
    if request.mask.window_left >= 0:
        first = first.maximum(diagonal - request.mask.window_left)
    if request.mask.window_right >= 0:
        end = end.minimum(diagonal + request.mask.window_right + 1)
    if request.mask.attention_chunk:
        chunk_start = diagonal - diagonal % request.mask.attention_chunk
        first, end = first.maximum(chunk_start), end.minimum(chunk_start + request.mask.attention_chunk)
    return first, end


def allowed_by_tensors(request: Request, sequence: Tensor, query: Tensor, key: Tensor, diagonal: Tensor) -> Tensor:
    """What attn_mask, tree_mask and a bias of -inf allow. The positions broadcast to (..., 1, query, key)."""
    allowed = torch.ones_like(key, dtype=torch.bool)
    if (mask := request.mask.attn_mask) is not None:
        allowed = allowed & entries(mask, sequence, query, key)
    if (bias := request.scores.attn_bias) is not None:
        allowed = allowed & (entries(bias, sequence, query, key) != -torch.inf)
    if (tree := request.mask.tree_mask) is not None:
        node = key - (diagonal - query)
        allowed = allowed & ((node < 0) | entries(tree[:, None], sequence, query, node))
    return allowed


def entry_index(x: Tensor, sequence: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
    """Where x holds these positions' entries for each of its heads. Clamping them broadcasts an axis of size 1."""
    heads = torch.arange(x.shape[-3] if x.dim() > 2 else 1, device=x.device)[:, None, None]
    positions = (sequence, heads, query, key)[4 - x.dim() :]
    return tuple(position.clamp(0, size - 1) for position, size in zip(positions, x.shape, strict=True))


def entries(x: Tensor, sequence: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return x[entry_index(x, sequence, query, key)]


def selected_blocks(request: Request, index: int, sequence: Sequence, queries: Tensor) -> Tensor | None:
    """(kv_head or 1, group or 1, query, key block): what these queries of one sequence select. None if dense."""
    if request.mask.block_mask is not None:
        mask = request.mask.block_mask[index % len(request.mask.block_mask)][:, queries // request.mask.block_q] != 0
        return rearrange(mask, "(kv group) q block -> kv group q block", kv=min(len(mask), request.heads_k))
    if request.mask.block_indices is None:
        return None
    indices = (
        request.mask.block_indices
        if request.layout.cu_seqlens_q is not None
        else request.mask.block_indices[sequence.q_row]
    )
    indices = rearrange(indices[sequence.q_start + queries], "q kv topk -> kv 1 q topk").long()
    blocks = -(-sequence.seqlen_k // request.mask.block_k)
    # Indices that select nothing land in a spare last column.
    indices = indices.where((indices >= 0) & (indices < blocks), blocks)
    nothing = repeat(indices.new_zeros(indices.shape[:-1], dtype=torch.bool), "... -> ... block", block=blocks + 1)
    return nothing.scatter(-1, indices, True)[..., :blocks]
