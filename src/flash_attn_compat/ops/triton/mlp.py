"""An MLP with squared ReLU, under the names of upstream's Triton kernels."""

import torch
from torch import Tensor

from ..fused_dense import FusedMLP, fused_mlp_func

__all__ = ["FusedDenseSqreluDense", "FusedDenseSqreluDenseFunc", "fused_dense_sqrelu_dense_function"]


def fused_dense_sqrelu_dense_function(
    x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor, checkpoint_lvl: int = 0
) -> Tensor:
    return fused_mlp_func(x, weight1, weight2, bias1, bias2, "sqrelu", checkpoint_lvl=checkpoint_lvl)


class FusedDenseSqreluDenseFunc:
    apply = staticmethod(fused_dense_sqrelu_dense_function)


class FusedDenseSqreluDense(FusedMLP):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        checkpoint_lvl: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_features, hidden_features, out_features, bias1, bias2, "sqrelu",
            checkpoint_lvl=checkpoint_lvl, device=device, dtype=dtype,
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)
