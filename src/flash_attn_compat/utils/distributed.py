"""Collectives along the first axis. The `_raw` forms return (result, handle), and the others have gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

__all__ = [
    "AllGatherFunc",
    "AllReduceFunc",
    "ReduceScatterFunc",
    "all_gather",
    "all_gather_raw",
    "all_reduce",
    "all_reduce_raw",
    "allreduce_sequence_parallel_grad",
    "get_dim_for_local_rank",
    "reduce_scatter",
    "reduce_scatter_raw",
    "sync_shared_params",
]


def all_gather_raw(input_: Tensor, process_group: "dist.ProcessGroup", async_op: bool = False) -> tuple[Tensor, Any]:
    out = input_.new_empty(dist.get_world_size(process_group) * len(input_), *input_.shape[1:])
    return out, dist.all_gather_into_tensor(out, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(
    input_: Tensor, process_group: "dist.ProcessGroup", async_op: bool = False
) -> tuple[Tensor, Any]:
    ranks = dist.get_world_size(process_group)
    if len(input_) % ranks:
        raise ValueError(f"input_ has {len(input_)} rows; they must divide evenly among {ranks} ranks")
    out = input_.new_empty(len(input_) // ranks, *input_.shape[1:])
    return out, dist.reduce_scatter_tensor(out, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(input_: Tensor, process_group: "dist.ProcessGroup", async_op: bool = False) -> tuple[Tensor, Any]:
    """Sums in place if `input_` is contiguous."""
    out = input_.contiguous()
    return out, dist.all_reduce(out, group=process_group, async_op=async_op)


def all_gather(input_: Tensor, process_group: "dist.ProcessGroup") -> Tensor:
    return _Collective.apply(input_, process_group, all_gather_raw, reduce_scatter_raw)


def reduce_scatter(input_: Tensor, process_group: "dist.ProcessGroup") -> Tensor:
    return _Collective.apply(input_, process_group, reduce_scatter_raw, all_gather_raw)


def all_reduce(input_: Tensor, process_group: "dist.ProcessGroup") -> Tensor:
    """The gradient passes through unchanged, as every rank goes on to compute the same loss."""
    return _Collective.apply(input_, process_group, _sum if torch.is_grad_enabled() else all_reduce_raw, _unchanged)


def _sum(x: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, Any]:
    """Into a copy, since autograd or checkpointing may have kept x."""
    return all_reduce_raw(x.clone(), group)


def _unchanged(x: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, None]:
    return x, None


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "dist.ProcessGroup", run: Callable, adjoint: Callable) -> Tensor:
        ctx.arguments = group, adjoint, run
        return run(x, group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Collective.apply(gradient, *ctx.arguments), None, None, None


# Upstream's autograd functions, for callers of `.apply`.
class AllGatherFunc:
    apply = staticmethod(all_gather)


class ReduceScatterFunc:
    apply = staticmethod(reduce_scatter)


class AllReduceFunc:
    apply = staticmethod(all_reduce)


def sync_shared_params(model: nn.Module, process_group: "dist.ProcessGroup") -> None:
    """Copy each parameter marked `_shared_params` from the group's first rank."""
    for parameter in _marked(model, "_shared_params"):
        dist.broadcast(parameter.detach(), dist.get_global_rank(process_group, 0), process_group)


def allreduce_sequence_parallel_grad(model: nn.Module, process_group: "dist.ProcessGroup") -> None:
    """Sum the gradient of each parameter marked `_sequence_parallel` over the group."""
    for parameter in _marked(model, "_sequence_parallel"):
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad, group=process_group)


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """This rank's share of `dim`, dealt out in units of `multiple_of`. The first ranks get what is left over."""
    return multiple_of * len(range(local_rank, dim // multiple_of, world_size))


def _marked(model: nn.Module, mark: str) -> list[nn.Parameter]:
    """In order of name, which is the same on every rank."""
    parameters = dict(model.named_parameters())
    return [parameters[name] for name in sorted(parameters) if getattr(parameters[name], mark, False)]
