"""Cross-entropy as a module."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..ops.triton.cross_entropy import cross_entropy_loss

__all__ = ["CrossEntropyLoss", "SoftmaxCrossEntropyLossFn", "cross_entropy_loss"]


class CrossEntropyLoss(nn.Module):
    """`cross_entropy_loss`, reduced over the rows that are not ignored. `return_z_loss` gives (loss, z-loss)."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise NotImplementedError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.lse_square_scale = logit_scale, lse_square_scale
        self.inplace_backward, self.process_group, self.return_z_loss = inplace_backward, process_group, return_z_loss

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        losses, z_losses = cross_entropy_loss(
            input, target, precomputed_lse, label_smoothing=self.label_smoothing, logit_scale=self.logit_scale,
            lse_square_scale=self.lse_square_scale, ignore_index=self.ignore_index,
            inplace_backward=self.inplace_backward, process_group=self.process_group,
        )  # fmt: skip
        loss = self._reduce(losses, target)
        return (loss, self._reduce(z_losses, target)) if self.return_z_loss else loss

    def _reduce(self, losses: Tensor, target: Tensor) -> Tensor:
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / (target != self.ignore_index).sum()


class SoftmaxCrossEntropyLossFn:
    """The autograd function of flash-attn before 2.2.2, for callers of `.apply`."""

    @staticmethod
    def apply(
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        ignored_index: int = -100,
        inplace_backward: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> Tensor:
        return cross_entropy_loss(
            logits, labels, label_smoothing=smoothing, ignore_index=ignored_index,
            inplace_backward=inplace_backward, process_group=process_group,
        )[0]  # fmt: skip
