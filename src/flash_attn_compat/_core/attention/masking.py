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
    if request.window_left >= 0:
        first = first.maximum(diagonal - request.window_left)
    if request.window_right >= 0:
        end = end.minimum(diagonal + request.window_right + 1)
    if request.attention_chunk:
        chunk_start = diagonal - diagonal % request.attention_chunk
        first, end = first.maximum(chunk_start), end.minimum(chunk_start + request.attention_chunk)
    return first, end


def selected_blocks(request: Request, index: int, sequence: Sequence, queries: Tensor) -> Tensor | None:
    """(kv_head or 1, group or 1, query, key block): what these queries of one sequence select. None if dense."""
    if request.block_mask is not None:
        mask = request.block_mask[index % len(request.block_mask)][:, queries // request.block_q] != 0
        return rearrange(mask, "(kv group) q block -> kv group q block", kv=min(len(mask), request.heads_k))
    if request.block_indices is None:
        return None
    indices = request.block_indices if request.cu_seqlens_q is not None else request.block_indices[sequence.q_row]
    indices = rearrange(indices[sequence.q_start + queries], "q kv topk -> kv 1 q topk").long()
    blocks = -(-sequence.seqlen_k // request.block_k)
    # Indices that select nothing land in a spare last column.
    indices = indices.where((indices >= 0) & (indices < blocks), blocks)
    nothing = repeat(indices.new_zeros(indices.shape[:-1], dtype=torch.bool), "... -> ... block", block=blocks + 1)
    return nothing.scatter(-1, indices, True)[..., :blocks]
