"""The `xentropy_cuda_lib` extension.

The logits may be one rank's part of `total_classes`. A label outside them adds nothing but its smoothing, and callers
rely on that for labels that are ignored or belong to another rank.
"""

import torch
from torch import Tensor

from ....._core.attention.request import compute_dtype
from .....ops._overwrite import overwrite


@torch.no_grad()
def forward(input: Tensor, labels: Tensor, smoothing: float, total_classes: int = -1) -> list[Tensor]:
    """Each row's loss and log-sum-exp."""
    logits = input.to(compute_dtype(input))
    lse, (column, inside) = logits.logsumexp(1), _locate(labels, logits)
    losses = (1 - smoothing) * (lse.unsqueeze(1) - logits.gather(1, column)).where(inside, 0).squeeze(1)
    if smoothing:
        losses += smoothing * (lse - logits.sum(1) / _classes(logits, total_classes))
    return [losses, lse]


@torch.no_grad()
def backward(
    grad_loss: Tensor, logits: Tensor, max_log_sum_exp: Tensor, labels: Tensor, smoothing: float, inplace: bool,
    total_classes: int = -1,
) -> Tensor:  # fmt: skip
    column, inside = _locate(labels, logits)
    grad = (logits - max_log_sum_exp.unsqueeze(1)).exp_().sub_(smoothing / _classes(logits, total_classes))
    grad.scatter_add_(1, column, inside.to(grad.dtype) * (smoothing - 1)).mul_(grad_loss.unsqueeze(1))
    return overwrite(logits, grad) if inplace else grad.to(logits.dtype)


def _locate(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """A column that can be read for each label, and whether it is the label's own. Both are (rows, 1)."""
    if logits.dim() != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(
            f"the logits have shape {tuple(logits.shape)} and labels {tuple(labels.shape)}; "
            "they must be (rows, classes) and (rows,)"
        )
    column = labels.clamp(0, logits.shape[1] - 1)
    return column.unsqueeze(1), (column == labels).unsqueeze(1)


def _classes(logits: Tensor, total_classes: int) -> int:
    return total_classes if total_classes > 0 else logits.shape[1]
