"""`SyncBatchNorm`, which PyTorch has only for accelerators."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .callers import Function, wrap
from .gpu import GPU


def patch() -> None:
    if GPU.real.type == "cpu" and dist.is_available():
        wrap(nn.SyncBatchNorm, "forward", _synchronized)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None


def _synchronized(real: Function) -> Function:
    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if not (self.training and dist.is_initialized()):
            return real(self, input)
        x = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
        rows = x.reshape(-1, x.shape[-1])
        count = int(_SumOverRanks.apply(torch.tensor(len(rows)), self.process_group))
        if count < 2:
            raise ValueError(f"SyncBatchNorm needs more than one value for each channel in training; got {count}")
        mean = _SumOverRanks.apply(rows.sum(0), self.process_group) / count
        variance = _SumOverRanks.apply((rows - mean).square().sum(0), self.process_group) / count
        if self.track_running_stats:
            _track(self, mean.detach(), variance.detach() * count / (count - 1))
        x = (x - mean) * (variance + self.eps).rsqrt()
        x = x if self.weight is None else x * self.weight
        x = x if self.bias is None else x + self.bias
        return torch.empty_like(input).copy_(x.movedim(-1, 1))  # in the input's dtype and memory format

    return forward


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked.add_(1)
    momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, value in (norm.running_mean, mean), (norm.running_var, variance):
        running.lerp_(value.to(running.dtype), momentum)
