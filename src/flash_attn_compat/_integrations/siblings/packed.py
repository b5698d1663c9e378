"""Masks over packed sequences that flash-attn cannot spell."""

import torch
from torch import Tensor

from ..._core.attention.sequences import locate_tokens


def top_left_ranges(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, total_q: int, window: int | None = None) -> Tensor:
    """`key_ranges` in which query i of a sequence sees its keys up to i, or the last `window` of those."""
    sequence, query = locate_tokens(cu_seqlens_q, total_q)
    first = torch.zeros_like(query) if window is None else (query + 1 - window).clamp(min=0)
    return torch.stack([first, query + 1], -1).minimum(cu_seqlens_k.diff()[sequence, None])
