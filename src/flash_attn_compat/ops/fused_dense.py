"""Linear layers and two-layer MLPs. With `return_residual`, each returns (output, input)."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from .._core.checks import check_shape, check_tensor
from .._core.mirror.left_out import TENSOR_PARALLEL, left_out
from ..utils.distributed import all_gather_raw, all_reduce, all_reduce_raw, reduce_scatter, reduce_scatter_raw
from .activations import gelu_bwd, gelu_fwd, relu_bwd, sqrelu_bwd, sqrelu_fwd

__all__ = [
    "ColumnParallelLinear",
    "FusedDense",
    "FusedDenseFunc",
    "FusedMLP",
    "FusedMLPFunc",
    "ParallelFusedMLP",
    "RowParallelLinear",
    "fused_dense_func",
    "fused_mlp_func",
]
# Callers take these from here, because upstream's module happens to import them.
__all__ += ["all_gather_raw", "all_reduce", "all_reduce_raw", "reduce_scatter", "reduce_scatter_raw"]
__all__ += ["gelu_bwd", "relu_bwd", "sqrelu_bwd", "sqrelu_fwd"]

_ACTIVATIONS: dict[str, Any] = {"gelu_approx": gelu_fwd, "relu": F.relu, "sqrelu": sqrelu_fwd}


def fused_dense_func(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    return_residual: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
    sequence_parallel: bool = True,
) -> Any:
    _check_one_process(process_group)
    out = _linear(x, weight, bias, "")
    return (out, x) if return_residual else out


def fused_mlp_func(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "gelu_approx",
    save_pre_act: bool = True,
    return_residual: bool = False,
    checkpoint_lvl: int = 0,
    heuristic: int | str = 0,
    process_group: "dist.ProcessGroup | None" = None,
    sequence_parallel: bool = True,
) -> Any:
    """`save_pre_act`, `checkpoint_lvl` and `heuristic` tune upstream's kernel, change no result, and are ignored."""
    _check_one_process(process_group)
    _check_activation(activation)
    out = _linear(_ACTIVATIONS[activation](_linear(x, weight1, bias1, "1")), weight2, bias2, "2")
    return (out, x) if return_residual else out


class FusedDense(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: "dist.ProcessGroup | None" = None) -> Any:
        return fused_dense_func(x, self.weight, self.bias, self.return_residual, process_group)


class FusedMLP(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        activation: str = "gelu_approx",
        return_residual: bool = False,
        checkpoint_lvl: int = 0,
        heuristic: int | str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_activation(activation)
        self.activation, self.return_residual = activation, return_residual
        self.checkpoint_lvl, self.heuristic = checkpoint_lvl, heuristic
        hidden_features = hidden_features or 4 * in_features
        self.fc1 = nn.Linear(in_features, hidden_features, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden_features, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor, process_group: "dist.ProcessGroup | None" = None) -> Any:
        return fused_mlp_func(
            x, self.fc1.weight, self.fc2.weight, self.fc1.bias, self.fc2.bias, self.activation,
            return_residual=self.return_residual, process_group=process_group,
        )  # fmt: skip


# Upstream's autograd functions, for callers of `.apply`. PyTorch differentiates ours by itself.
class FusedDenseFunc:
    apply = staticmethod(fused_dense_func)


class FusedMLPFunc:
    @staticmethod
    def apply(x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, *others: Any) -> Any:
        return fused_mlp_func(x, weight1, weight2, bias1, *others)


ColumnParallelLinear = left_out("ColumnParallelLinear", TENSOR_PARALLEL)
RowParallelLinear = left_out("RowParallelLinear", TENSOR_PARALLEL)
ParallelFusedMLP = left_out("ParallelFusedMLP", TENSOR_PARALLEL)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, layer: str) -> Tensor:
    check_tensor("x", x)
    check_tensor(f"weight{layer}", weight)
    check_shape(f"weight{layer}", weight, out_features=None, in_features=x.shape[-1])
    if bias is not None:
        check_tensor(f"bias{layer}", bias)
        check_shape(f"bias{layer}", bias, out_features=len(weight))
    return F.linear(x, weight, bias)


def _check_activation(activation: str) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it must be {' or '.join(map(repr, _ACTIVATIONS))}")


def _check_one_process(process_group: "dist.ProcessGroup | None") -> None:
    if process_group is not None and process_group.size() > 1:
        raise NotImplementedError(
            f"process_group has {process_group.size()} ranks; it must be None, as tensor parallelism is out of scope"
        )
