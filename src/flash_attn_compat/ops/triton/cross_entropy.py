"""Cross-entropy in fp32, a few rows at a time, so that no fp32 copy of the logits is ever held."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...core.checks import FLOATS, INDICES, check_dtype, check_shape, check_tensor
from ...utils.distributed import all_gather_raw

__all__ = ["CrossEntropyLoss", "cross_entropy_loss"]

# Logits at a time. On a CPU they stay in the cache, and elsewhere they outweigh the cost of launching kernels.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**18, 2**26


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
    *,
    ignored_index: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss and z-loss, for logits (batch, vocab_size) times `logit_scale`, and labels (batch,).

    The z-loss is `lse_square_scale * lse ** 2`. The loss includes it, and the copy returned has no gradient.
    With `process_group`, each rank holds an equal share of the vocabulary, in rank order, and all get the same loss.
    `inplace_backward` permits overwriting the logits, which we never do. `ignored_index` is `ignore_index` as
    flash-attn 2.5.0 spelled it.
    """
    ignore_index = ignore_index if ignored_index is None else ignored_index
    _check(logits, labels, precomputed_lse)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; it must be from 0 to 1")
    if not logit_scale > 0:
        raise ValueError(f"logit_scale is {logit_scale}; it must be positive")
    rank, ranks = (0, 1) if process_group is None else (dist.get_rank(process_group), process_group.size())
    vocab_size, counted = ranks * logits.shape[1], labels != ignore_index
    invalid = counted & ((labels < 0) | (labels >= vocab_size))
    if labels.is_cpu and not torch.compiler.is_compiling() and invalid.any():
        row = int(invalid.nonzero()[0])
        raise ValueError(
            f"labels[{row}] is {int(labels[row])}; it must be from 0 to {vocab_size - 1}, "
            f"or ignore_index, {ignore_index}"
        )
    lse, target = _LseAndTarget.apply(
        logits, labels.long() - rank * logits.shape[1], counted, precomputed_lse if logit_scale == 1 else None,
        logit_scale, 1 - label_smoothing, label_smoothing / vocab_size, process_group if ranks > 1 else None,
    )  # fmt: skip
    lse = lse.where(counted, 0)
    z_losses = lse_square_scale * lse.square()
    losses = lse - target.where(counted, 0)
    losses = losses + z_losses if lse_square_scale else losses
    return losses.masked_fill(invalid, torch.nan), z_losses.detach()


class CrossEntropyLoss:
    """Upstream's autograd function, for callers of `.apply`. The module of this name is in `losses.cross_entropy`."""

    apply = staticmethod(cross_entropy_loss)


class _LseAndTarget(torch.autograd.Function):
    """Each row's log-sum-exp, and its target: `on_label` times the label's logit, plus `on_all` times every logit."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        columns: Tensor,
        counted: Tensor,
        lse: Tensor | None,
        scale: float,
        on_label: float,
        on_all: float,
        group: "dist.ProcessGroup | None",
    ) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        held = (columns >= 0) & (columns < logits.shape[1])  # else another rank has the label, or it is ignored
        columns = columns.where(held, 0)[:, None]
        target = on_label * logits.gather(1, columns)[:, 0].to(dtype).where(held, 0)
        if on_all:
            target += on_all * torch.cat([logits[rows].sum(1, dtype=dtype) for rows in _chunks(logits)])
        target *= scale
        if lse is None:
            lse = torch.cat([_log_sum_exp(logits[rows].to(dtype), scale) for rows in _chunks(logits)])
        else:
            lse = lse.to(dtype, copy=True)
        if group is not None:
            shares = all_gather_raw(torch.stack([lse, target])[None], group)[0]
            lse, target = shares[:, 0].logsumexp(0), shares[:, 1].sum(0)
        # An ignored row gets no gradient even if its logits are all -inf.
        ctx.save_for_backward(logits, columns, held, lse.where(counted, torch.inf))
        ctx.factors = scale, on_label, on_all
        return lse, target

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_lse: Tensor, d_target: Tensor) -> tuple[Tensor | None, ...]:
        logits, columns, held, lse = ctx.saved_tensors
        scale, on_label, on_all = ctx.factors
        d_lse, d_target, shift = scale * d_lse[:, None], scale * d_target[:, None], -lse[:, None]
        d_label = on_label * d_target * held[:, None]
        d_logits = torch.empty_like(logits)
        for rows in _chunks(logits):
            gradient = torch.add(shift[rows], logits[rows], alpha=scale).exp_().mul_(d_lse[rows])
            if on_all:
                gradient.add_(d_target[rows], alpha=on_all)
            d_logits[rows] = gradient.scatter_add_(1, columns[rows], d_label[rows])
        return d_logits, *[None] * 7


def _log_sum_exp(logits: Tensor, scale: float) -> Tensor:
    """By way of `log_softmax`, which PyTorch fuses and `logsumexp` it does not."""
    logits = logits if scale == 1 else logits * scale
    top = logits.amax(1)
    return (top - logits.log_softmax(1).amax(1)).where(top > -torch.inf, top)


def _chunks(logits: Tensor) -> Iterator[slice]:
    if torch.compiler.is_compiling():
        yield slice(None)
        return
    # PyTorch gives each thread whole rows.
    threads = torch.get_num_threads()
    width = logits.shape[1]
    step = threads * max(1, _CPU_CHUNK // width) if logits.is_cpu else max(1, _ACCELERATOR_CHUNK // width)
    for start in range(0, max(len(logits), 1), step):
        yield slice(start, start + step)


def _check(logits: Tensor, labels: Tensor, lse: Tensor | None) -> None:
    check_tensor("logits", logits)
    check_dtype("logits", logits, FLOATS)
    check_shape("logits", logits, batch=None, vocab_size=None)
    if not logits.shape[1]:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; the vocabulary must not be empty")
    given = [("labels", labels, INDICES)] + ([] if lse is None else [("precomputed_lse", lse, FLOATS)])
    for name, tensor, dtypes in given:
        check_tensor(name, tensor)
        check_dtype(name, tensor, dtypes)
        check_shape(name, tensor, batch=len(logits))
        if tensor.device != logits.device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on the device of logits, {logits.device}")
