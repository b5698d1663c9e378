"""Block-Sparse-Attention's functions.

`head_mask_type` is 0 for a dense head, 1 for one that takes the next mask of `base_blockmask`, and -1 for a streaming
head, which sees the first and the latest keys. `streaming_info` counts those for each head, in blocks or in tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ..._core.attention.combine import combine
from ..._core.attention.sequences import locate_tokens
from ..._core.checks import check_shape, check_tensor
from ...flash_attn_interface import flash_attn_varlen_func

_BLOCK = 128


def block_sparse_attn_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, head_mask_type: Tensor,
    streaming_info: Tensor | None, base_blockmask: Tensor | None, max_seqlen_q_: int, max_seqlen_k_: int,
    p_dropout: float, deterministic: bool = False, softmax_scale: float | None = None, is_causal: bool = False,
    exact_streaming: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    check_tensor("head_mask_type", head_mask_type)
    check_shape("head_mask_type", head_mask_type, heads=q.shape[1])
    kinds, batch = head_mask_type.tolist(), len(cu_seqlens_q) - 1
    sparse, streaming = ([head for head, kind in enumerate(kinds) if kind * sign > 0] for sign in (1, -1))
    rows, columns = (-(-int(length) // _BLOCK) for length in (max_seqlen_q_, max_seqlen_k_))
    blocks = q.new_ones(batch, len(kinds), rows, columns, dtype=torch.bool)
    if sparse:
        check_tensor("base_blockmask", base_blockmask)
        assert base_blockmask is not None
        check_shape("base_blockmask", base_blockmask, batch=batch, sparse_heads=len(sparse), rows=rows, columns=columns)
        blocks[:, sparse] = base_blockmask != 0
    attend = partial(
        flash_attn_varlen_func, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q_, max_seqlen_k_, p_dropout,
        softmax_scale, is_causal, deterministic=deterministic, block_size=_BLOCK,
    )  # fmt: skip
    if streaming:
        check_tensor("streaming_info", streaming_info)
        assert streaming_info is not None
        check_shape("streaming_info", streaming_info, **{"2 * heads": 2 * len(kinds)})
        counts = streaming_info.view(-1, 2)[streaming]
        if exact_streaming:
            if p_dropout or not is_causal:
                raise ValueError("exact_streaming needs is_causal=True and p_dropout=0")
            out, lse = _by_tokens(attend, blocks, streaming, counts, cu_seqlens_q, cu_seqlens_k, len(q))
            return (out, _padded(lse, cu_seqlens_q, max_seqlen_q_), None) if return_attn_probs else out
        blocks[:, streaming] = _streaming_blocks(
            counts, cu_seqlens_q.diff(), cu_seqlens_k.diff(), rows, columns, is_causal
        )
    if not return_attn_probs:
        return attend(block_mask=blocks)
    out, lse, kept = attend(block_mask=blocks, return_attn_probs=True)
    return out, _padded(lse, cu_seqlens_q, max_seqlen_q_), kept


def _streaming_blocks(counts: Tensor, queries: Tensor, keys: Tensor, rows: int, columns: int, causal: bool) -> Tensor:
    """(batch, head, row, column)."""
    sink, local = rearrange(counts, "head which -> which head 1 1")
    queries, keys = (rearrange(x, "batch -> batch 1 1 1") for x in (queries, keys))
    row, column = torch.arange(rows, device=counts.device)[:, None], torch.arange(columns, device=counts.device)
    ahead = -(-(keys - queries).clamp(min=0) // _BLOCK) - (queries - keys).clamp(min=0) // _BLOCK
    end = ahead + row + 1 if causal else -(-keys // _BLOCK)
    return (column < sink) | ((column >= end - local) & (column < end))


def _by_tokens(
    attend: Callable[..., Any], blocks: Tensor, heads: list[int], counts: Tensor, cu_q: Tensor, cu_k: Tensor, total: int
) -> tuple[Tensor, Tensor]:
    """The first and the latest keys are attended separately, for the heads that share their counts, and merged."""
    sequence, query = locate_tokens(cu_q, total)
    end = query + (cu_k.diff() - cu_q.diff())[sequence] + 1
    blocks[:, heads] = False
    parts = [attend(block_mask=blocks, return_attn_probs=True)]
    for setting in counts.unique(dim=0):
        chosen = torch.zeros_like(blocks)
        chosen[:, heads] = (counts == setting).all(1)[:, None, None]
        start = end - setting[1]
        for bounds in (0 * end, start.minimum(setting[0])), (start, end):
            ranges = torch.stack(bounds, -1).clamp(min=0)
            parts.append(attend(block_mask=chosen, key_ranges=ranges, return_attn_probs=True))
    out, lse = combine(torch.stack([part[0] for part in parts]), torch.stack([part[1].T for part in parts]))
    return out.to(parts[0][0].dtype), lse.T


def _padded(lse: Tensor, cu_seqlens_q: Tensor, max_seqlen_q: int) -> Tensor:
    """(batch, heads, max_seqlen_q), as in the release of flash-attn from which the package was made."""
    sequence, query = locate_tokens(cu_seqlens_q, lse.shape[1])
    padded = lse.new_zeros(len(cu_seqlens_q) - 1, len(lse), int(max_seqlen_q))
    padded[sequence, :, query] = lse.T
    return padded


def token_streaming_attn_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, head_mask_type: Tensor,
    streaming_info: Tensor, max_seqlen_q_: int, max_seqlen_k_: int, deterministic: bool = False,
    softmax_scale: float | None = None, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    return block_sparse_attn_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info, None, max_seqlen_q_, max_seqlen_k_, 0.0,
        deterministic, softmax_scale, True, True, return_attn_probs,
    )  # fmt: skip


def block_streaming_attn_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, head_mask_type: Tensor,
    streaming_info: Tensor, max_seqlen_q_: int, max_seqlen_k_: int, p_dropout: float, deterministic: bool = False,
    softmax_scale: float | None = None, is_causal: bool = True, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    return block_sparse_attn_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info, None, max_seqlen_q_, max_seqlen_k_,
        p_dropout, deterministic, softmax_scale, is_causal, False, return_attn_probs,
    )  # fmt: skip


ATTENTION_FUNCTIONS = NAMES = {
    function.__name__: function
    for function in (block_sparse_attn_func, token_streaming_attn_func, block_streaming_attn_func)
}
