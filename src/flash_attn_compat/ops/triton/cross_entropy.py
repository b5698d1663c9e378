"""Cross-entropy in fp32, a few rows at a time, so that no fp32 copy of the logits is ever held."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from ..._core.checks import FLOATS, INDICES, check_dtype, check_shape, check_tensor
from ..._core.dispatch.tensors import is_traced
from ...utils.distributed import all_reduce
from .._blocks import cast, formula_gradients, is_readable, needs_formula, repays_blocks, wide, widened

__all__ = ["CrossEntropyLoss", "cross_entropy_loss"]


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
    lse = None if precomputed_lse is None or logit_scale != 1 else precomputed_lse.detach().to(wide(logits.dtype))
    in_blocks, labels = repays_blocks(logits, labels, lse), labels.long()
    if not (in_blocks or lse_square_scale) and None is process_group is lse:
        options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        try:
            losses = F.cross_entropy(_scaled(logits, logit_scale), labels, reduction="none", **options)
            return losses, torch.zeros_like(losses)
        except IndexError:
            pass  # a label is out of range, which the check below names

    ignored = labels == ignore_index
    columns = labels.masked_fill(ignored, 0)
    _check_labels(columns, vocab_size, ignore_index)
    width, held = logits.shape[1], None
    if process_group is not None:
        # A label that no rank holds stays outside the logits, where the device refuses to gather it.
        held = columns.div(width, rounding_mode="floor").clamp(0, process_group.size() - 1) == process_group.rank()
        columns = (columns - process_group.rank() * width).where(held, 0)
    reduce = _RowSums.apply if in_blocks else _row_sums
    shift, log_sum, chosen, total = reduce(logits, columns, lse, logit_scale, label_smoothing > 0)
    if process_group is not None:
        shift, log_sum, chosen, total = _merge(process_group, width, shift, log_sum, chosen, total, held)
    losses = log_sum - chosen
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (log_sum - total / vocab_size)
    if not lse_square_scale:
        return losses.masked_fill(ignored, 0), torch.zeros_like(losses)
    z_losses = lse_square_scale * (shift + log_sum).masked_fill(ignored, 0).square()
    return losses.masked_fill(ignored, 0) + z_losses, z_losses.detach()


class CrossEntropyLoss:
    """Upstream's autograd function, for callers of `.apply`. The module of this name is in `losses.cross_entropy`."""

    apply = staticmethod(cross_entropy_loss)


def _row_sums(logits: Tensor, columns: Tensor, lse: Tensor | None, scale: float, smooths: bool) -> tuple[Tensor, ...]:
    """A constant shift for each row. Then, of x = scale * logits - shift: lse(x), x[column], and sum(x) or zeros."""
    x = _scaled(logits, scale)
    shift = x.detach().amax(1) if lse is None else lse
    x = x - shift[:, None]
    log_sum = x.exp().sum(1).log()
    if lse is not None:  # it gives the value, and the logits give the gradient
        log_sum = log_sum - log_sum.detach()
    return shift, log_sum, x.gather(1, columns[:, None])[:, 0], x.sum(1) if smooths else torch.zeros_like(shift)


def _in_blocks(logits: Tensor, columns: Tensor, lse: Tensor | None, scale: float, smooths: bool) -> tuple[Tensor, ...]:
    shift, sums, total = (logits.new_zeros(len(logits), 1, dtype=wide(logits.dtype)) for _ in range(3))
    if lse is not None:
        shift[:, 0] = lse
    for rows, x in widened(logits, shift.dtype) if lse is None or smooths else ():
        x = x if scale == 1 else x.mul_(scale)
        if lse is None:
            shift[rows] = x.amax(1, keepdim=True)
        x.sub_(shift[rows])
        if smooths:
            total[rows] = x.sum(1, keepdim=True)
        sums[rows] = _exp_(x).sum(1, keepdim=True)
    chosen = _scaled(logits.gather(1, columns[:, None]), scale) - shift
    return tuple(x.flatten() for x in (shift, sums.log() if lse is None else torch.zeros_like(sums), chosen, total))


class _RowSums(torch.autograd.Function):
    """`_row_sums`, a block at a time."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, columns: Tensor, lse: Tensor | None, scale: float, smooths: bool
    ) -> tuple[Tensor, ...]:
        shift, log_sum, *sums = (_row_sums if is_traced() else _in_blocks)(logits, columns, lse, scale, smooths)
        ctx.save_for_backward(logits, columns, lse, shift[:, None], log_sum[:, None].exp())
        ctx.scale, ctx.smooths = scale, smooths
        ctx.mark_non_differentiable(shift)
        return shift, log_sum, *sums

    @staticmethod
    def backward(ctx: Any, _: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (logits, columns, lse, shift, sums), scale = ctx.saved_tensors, ctx.scale
        if needs_formula(*gradients):

            def formula(logits: Tensor) -> tuple[Tensor, ...]:
                return _row_sums(logits, columns, lse, scale, ctx.smooths)[1:]

            return *formula_gradients(formula, [logits], gradients), None, None, None, None
        d_log_sum, d_chosen, d_total = (scale * gradient[:, None] for gradient in gradients)
        d_logits = logits.new_empty(logits.shape)
        for rows, x in widened(logits, shift.dtype, d_logits):
            x = _exp_((x if scale == 1 else x.mul_(scale)).sub_(shift[rows]))
            x.mul_(d_log_sum[rows] / (sums[rows] if lse is None else x.sum(1, keepdim=True)))
            if ctx.smooths:
                x.add_(d_total[rows])
            d_logits[rows] = x.scatter_add_(1, columns[rows, None], d_chosen[rows])
        return d_logits, None, None, None, None


def _merge(group: "dist.ProcessGroup", width: int, *own: Any) -> tuple[Tensor, ...]:
    """The `_row_sums` of the whole vocabulary, from each rank's and whether it holds the label."""
    *sums, held = own
    shares = held.new_zeros(group.size(), 5, len(held), dtype=sums[0].dtype)
    shares[group.rank()] = torch.stack([*sums, held])
    shifts, log_sums, chosen, totals, holds = all_reduce(shares, group).unbind(1)
    shift = shifts.detach().amax(0)
    gaps = shifts.detach() - shift
    chosen = (chosen + gaps).where(holds > 0, 0)
    return shift, (log_sums + gaps).logsumexp(0), chosen.sum(0), (totals + width * gaps).sum(0)


def _scaled(logits: Tensor, scale: float) -> Tensor:
    x = cast(logits, wide(logits.dtype))
    return x if scale == 1 else x * scale


def _exp_(x: Tensor) -> Tensor:
    """On a CPU, exp2 is the faster."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def _check_labels(labels: Tensor, vocab_size: int, ignore_index: int) -> None:
    if is_readable(labels) and len(labels):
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
