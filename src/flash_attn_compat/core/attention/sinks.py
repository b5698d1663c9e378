"""Attention sinks for kernels that have none."""

import torch
from torch import Tensor


def fold_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Add one logit per head, with no value, to a finished softmax. `out` is scaled in place.

    out is (..., q, head, d), lse is (..., head, q) with -inf for a row that sees no key, and sinks is (head,).
    """
    total = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
    share = (lse - total).exp().where(lse != -torch.inf, 0)
    return out.mul_(share.transpose(-1, -2).unsqueeze(-1)), total
