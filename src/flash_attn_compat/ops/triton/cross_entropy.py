"""Cross-entropy in fp32, a few rows at a time, so that no fp32 copy of the logits is ever held."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._core.checks import FLOATS, INDICES, check_dtype, check_shape, check_tensor
from ...utils.distributed import all_gather_raw

__all__ = ["CrossEntropyLoss", "cross_entropy_loss"]

# Logits at a time. A CPU thread's share stays in the cache, and a GPU's outweighs the cost of launching kernels.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**19, 2**26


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
    if process_group is not None and process_group.size() == 1:
        process_group = None
    vocab_size = logits.shape[1] * (1 if process_group is None else process_group.size())
    ignored = labels == ignore_index
    columns = labels.long().masked_fill(ignored, 0)
    _check_labels(columns, vocab_size, ignore_index)
    if logits.numel() <= 2 * _CPU_CHUNK and process_group is None and precomputed_lse is None and not lse_square_scale:
        # Too small for chunks to repay their extra calls.
        scaled = logits.to(_wide(logits)) if logit_scale == 1 else logits.to(_wide(logits)) * logit_scale
        options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        losses = torch.nn.functional.cross_entropy(scaled, labels.long(), reduction="none", **options)
        return losses, torch.zeros_like(losses)
    loss = _Loss(logit_scale, 1 - label_smoothing, label_smoothing / vocab_size, lse_square_scale, process_group)
    return _CrossEntropy.apply(logits, columns, ignored, precomputed_lse if logit_scale == 1 else None, loss)


class CrossEntropyLoss:
    """Upstream's autograd function, for callers of `.apply`. The module of this name is in `losses.cross_entropy`."""

    apply = staticmethod(cross_entropy_loss)


class _Loss(NamedTuple):
    """Of x = scale * logits: lse(x) + z * lse(x) ** 2 - on_label * x[label] - on_all * sum(x)."""

    scale: float
    on_label: float
    on_all: float
    z: float
    group: "dist.ProcessGroup | None"


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, ignored: Tensor, lse: Tensor | None, loss: _Loss
    ) -> tuple[Tensor, Tensor]:
        dtype, columns, held = _wide(logits), labels[:, None], None
        if loss.group is not None:
            width = logits.shape[1]
            columns, held = columns % width, columns // width == dist.get_rank(loss.group)
        chosen = logits.gather(1, columns).to(dtype) * loss.scale
        lse = torch.cat([_lse(x) for _, x in _chunks(logits, loss.scale)]) if lse is None else lse.to(dtype)[:, None]
        target = loss.on_label * (chosen if held is None else chosen.where(held, 0))
        if loss.on_all:
            target += loss.on_all * torch.cat([x.sum(1, keepdim=True) for _, x in _chunks(logits, loss.scale)])

        slope = None  # of the loss in the LSE of the logits held here, where that is not 1
        if loss.group is not None:
            shares = all_gather_raw(torch.stack([lse, target])[None], loss.group)[0]
            own, lse, target = lse, shares[:, 0].logsumexp(0), shares[:, 1].sum(0)
            slope = (own - lse).exp()
        losses, z_losses = (lse - target)[:, 0], lse.new_zeros(len(lse))
        if loss.z:
            z_losses = (loss.z * lse[:, 0].square()).masked_fill(ignored, 0)
            losses, slope = losses + z_losses, (1 + 2 * loss.z * lse) * (1 if slope is None else slope)
        ctx.save_for_backward(logits, columns, ignored, held, slope)
        ctx.mark_non_differentiable(z_losses)
        ctx.loss = loss
        return losses.masked_fill(ignored, 0), z_losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_losses: Tensor, _: Tensor) -> tuple[Tensor, None, None, None, None]:
        (logits, columns, ignored, held, slope), loss = ctx.saved_tensors, ctx.loss
        d_losses = loss.scale * d_losses.masked_fill(ignored, 0)[:, None]
        d_lse = d_losses if slope is None else d_losses * slope
        d_chosen = -loss.on_label * (d_losses if held is None else d_losses * held)
        d_logits = torch.empty_like(logits)
        for rows, x in _chunks(logits, loss.scale):
            gradient = _softmax_times(x, d_lse[rows])
            if loss.on_all:
                gradient.sub_(d_losses[rows], alpha=loss.on_all)
            d_logits[rows] = gradient.scatter_add_(1, columns[rows], d_chosen[rows])
        return d_logits, None, None, None, None


def _chunks(logits: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, scaled and widened in one buffer, which the caller may overwrite."""
    batch, width = logits.shape
    if torch.compiler.is_compiling() or not batch:
        yield slice(None), logits.to(_wide(logits)) * scale
        return
    # On a CPU, PyTorch gives each thread whole rows.
    step = torch.get_num_threads() * -(-_CPU_CHUNK // width) if logits.is_cpu else -(-_ACCELERATOR_CHUNK // width)
    buffer = logits.new_empty(min(step, batch), width, dtype=_wide(logits))
    for start in range(0, batch, step):
        rows = slice(start, start + step)
        x = buffer[: batch - start].copy_(logits[rows])
        yield rows, x if scale == 1 else x.mul_(scale)


def _lse(x: Tensor) -> Tensor:
    if not _is_eager_on_cpu(x):  # PyTorch fuses log_softmax, and not logsumexp
        top, column = x.max(1, keepdim=True)
        return top - x.log_softmax(1).gather(1, column)
    top = x.amax(1, keepdim=True)
    return top + _exp_(x.sub_(top)).sum(1, keepdim=True).log()


def _softmax_times(x: Tensor, factor: Tensor) -> Tensor:
    if not _is_eager_on_cpu(x):
        return x.softmax(1).mul_(factor)
    weights = _exp_(x.sub_(x.amax(1, keepdim=True)))
    return weights.mul_(factor / weights.sum(1, keepdim=True))


def _exp_(x: Tensor) -> Tensor:
    """On a CPU, this is faster than `exp`. With the passes around it, it is also a little faster than `softmax`."""
    return x.mul_(math.log2(math.e)).exp2_()


def _is_eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _check_labels(labels: Tensor, vocab_size: int, ignore_index: int) -> None:
    """Only where reading them stalls no device and breaks no graph."""
    if _is_eager_on_cpu(labels) and len(labels):
        for label in map(int, labels.aminmax()):
            if not 0 <= label < vocab_size:
                raise ValueError(
                    f"labels holds {label}; it must hold 0 to {vocab_size - 1}, or ignore_index, {ignore_index}"
                )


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
        check_shape(name, tensor, batch=logits.shape[0])
        if tensor.device != logits.device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on the device of logits, {logits.device}")
