"""The operators of `SyncBatchNorm`, which PyTorch has only for accelerators. Their statistics are at least fp32."""

import torch
from torch import Tensor

from .callers import Function


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))


def _rows(x: Tensor) -> Tensor:
    return _channels_last(x).flatten(0, -2)


def _like(x: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(values.movedim(-1, 1))  # in its dtype and memory format


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_rows(x), 0, correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    x: Tensor, means: Tensor, invstds: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
    momentum: float, eps: float, counts: Tensor | int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    counts = torch.as_tensor(counts).to(means).expand(len(means))
    total = counts.sum()
    means, invstds, shares = means[counts > 0], invstds[counts > 0], counts[counts > 0] / total
    mean = shares @ means
    variance = shares @ (invstds**-2 - eps + (means - mean).square())
    for running, value in (running_mean, mean), (running_var, variance * total / (total - 1)):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scaled = (_channels_last(x) - mean) * (invstd if weight is None else invstd * weight)
    return _like(x, scaled if bias is None else scaled + bias)


def _backward_sums(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    sum_dy, sum_dy_xmu = _rows(dy).sum(0), (_rows(dy) * (_rows(x) - mean)).sum(0)
    dtype = mean.dtype if weight is None else weight.dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


def _backward(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, sum_dy: Tensor, sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:  # fmt: skip
    through_stats = (sum_dy + (_channels_last(x) - mean) * invstd.square() * sum_dy_xmu) / counts.sum()
    return _like(x, (_channels_last(dy) - through_stats) * (invstd if weight is None else invstd * weight))


KERNELS: dict[str, Function] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats": _gather_stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
}
