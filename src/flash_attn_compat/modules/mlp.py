"""Feed-forward layers. With `return_residual`, each returns (output, input)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._core.mirror.left_out import TENSOR_PARALLEL, left_out
from ..ops.activations import swiglu
from ..ops.fused_dense import ColumnParallelLinear, FusedMLP, ParallelFusedMLP, RowParallelLinear

__all__ = ["GatedMlp", "Mlp", "ParallelGatedMlp", "ParallelMLP"]
# Callers take these from here, because upstream's module happens to import them.
__all__ += ["ColumnParallelLinear", "FusedMLP", "ParallelFusedMLP", "RowParallelLinear", "swiglu"]


class Mlp(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.gelu,
        bias1: bool = True,
        bias2: bool = True,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_features = hidden_features or 4 * in_features
        self.return_residual = return_residual
        self.fc1 = nn.Linear(in_features, hidden_features, bias1, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(hidden_features, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        out = self.fc2(self.activation(self.fc1(x)))
        return (out, x) if self.return_residual else out


class GatedMlp(nn.Module):
    """The second half of fc1's output gates the first. The hidden size is rounded up to a multiple of `multiple_of`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.sigmoid,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int = 128,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_features = hidden_features or 8 * in_features // 3
        hidden_features += -hidden_features % multiple_of
        self.return_residual = return_residual
        self.fc1 = nn.Linear(in_features, 2 * hidden_features, bias1, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(hidden_features, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        value, gate = self.fc1(x).chunk(2, dim=-1)
        out = self.fc2(swiglu(gate, value) if self.activation is F.silu else value * self.activation(gate))
        return (out, x) if self.return_residual else out


ParallelMLP = left_out("ParallelMLP", TENSOR_PARALLEL)
ParallelGatedMlp = left_out("ParallelGatedMlp", TENSOR_PARALLEL)
