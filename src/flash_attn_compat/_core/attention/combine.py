"""Merging attention over disjoint sets of keys."""

import torch
from torch import Tensor

from ..dispatch.tensors import runs_eagerly


def combine(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """outs (part, ..., d) and lses (part, ...) to out (..., d) and lse (...), in fp32 or better.

    A part whose LSE is infinite, with either sign, saw no key. Its output is not read.
    """
    exact = torch.promote_types(torch.promote_types(outs.dtype, lses.dtype), torch.float32)
    empty = lses.isinf()
    nothing = empty.all(0)
    # Rows that no part saw get finite logits, so that their gradients are zero rather than NaN.
    logits = lses.to(exact).masked_fill(empty, -torch.inf).masked_fill(nothing, 0)
    lse = logits.logsumexp(0)
    # Weights taken from a large LSE would carry its rounding, and would not add up to 1.
    weights = logits.softmax(0)[..., None]
    # Masking is the slowest step, and most calls have no empty part. A checkpoint must save the same each time.
    if outs.requires_grad or not (lses.is_cpu and runs_eagerly([lses])) or empty.any():
        outs = outs.masked_fill(empty[..., None], 0)
    return (outs * weights).sum(0).contiguous(), lse.masked_fill(nothing, -torch.inf)
