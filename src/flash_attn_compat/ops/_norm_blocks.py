"""The residual sum and the norm, as a formula and a block of rows at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.dispatch.tensors import is_traced
from ._blocks import cast, formula_gradients, needs_formula, widened


def formula(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, is_rms_norm: bool) -> Tensor:
    """The three tensors have one dtype."""
    if not is_rms_norm:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    out = F.rms_norm(x, weight.shape, weight, eps)
    return out if bias is None else out + bias


class AddNorm(torch.autograd.Function):
    """The norm of x + residual (rows, width), computed in the dtype of the weight and the bias.

    Returns it in `dtype`, and the sum in `sum_dtype`. The backward pass works from that sum, or without one from x.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        is_rms_norm: bool,
        dtype: torch.dtype,
        sum_dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor | None]:
        total = None
        if is_traced():
            exact = cast(x, weight.dtype) if residual is None else cast(x, weight.dtype) + residual
            out = cast(formula(exact, weight, bias, eps, is_rms_norm), dtype)
            total, means = None if sum_dtype is None else cast(exact, sum_dtype), exact.mean(1, keepdim=True)
            scales = ((exact if is_rms_norm else exact - means).square().mean(1, keepdim=True) + eps).rsqrt()
        elif not is_rms_norm and None is residual is sum_dtype and x.dtype == dtype and _has_mixed_kernel(x, weight):
            out, means, scales = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
        else:
            total = None if sum_dtype is None else x.new_empty(x.shape, dtype=sum_dtype)
            out, (means, scales) = x.new_empty(x.shape, dtype=dtype), weight.new_empty(2, len(x), 1)
            residuals = None if residual is None else widened(residual, weight.dtype)
            for rows, block in widened(x, weight.dtype, out if is_rms_norm or total is None else total):
                if residuals is not None:
                    block.add_(next(residuals)[1])
                if total is not None:
                    total[rows] = block
                if is_rms_norm:
                    length = torch.linalg.vector_norm(block, dim=1, keepdim=True)
                    block.mul_(scales[rows].fill_(eps).addcmul_(length, length, value=1 / x.shape[1]).rsqrt_())
                    out[rows] = block.mul_(weight) if bias is None else torch.addcmul(bias, block, weight, out=block)
                else:
                    out[rows], means[rows], scales[rows] = torch.native_layer_norm(
                        block, weight.shape, weight, bias, eps
                    )
        ctx.save_for_backward(x if total is None else total, weight, bias, means, scales)
        ctx.options, ctx.dtype = (eps, is_rms_norm), dtype
        ctx.dx_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        ctx.set_materialize_grads(False)
        return out, total

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight, bias, means, scales = ctx.saved_tensors
        if dout is None or needs_formula(dout, dtotal):

            def outputs(total: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
                return cast(formula(cast(total, weight.dtype), weight, bias, *ctx.options), ctx.dtype), total

            dx, dweight, dbias = formula_gradients(outputs, (total, weight, bias), (dout, dtotal))
        else:
            dx, dweight, dbias = _backward(ctx, dout, dtotal, total, weight, bias, means, scales)
        gradients = zip((dx, dx, dweight, dbias), ctx.needs_input_grad, strict=False)
        return *(gradient if needed else None for gradient, needed in gradients), None, None, None, None


def _has_mixed_kernel(x: Tensor, weight: Tensor) -> bool:
    """The CPU's LayerNorm takes 16-bit rows with fp32 parameters, though it sums their gradients in 16 bits."""
    return x.is_cpu and weight.dtype == torch.float32


def _backward(ctx: Any, dout: Tensor, dtotal: Tensor | None, *saved: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the sum, the weight and the bias."""
    (total, weight, bias, means, scales), is_rms_norm = saved, ctx.options[1]
    dweight, dbias = weight.new_zeros(2, len(weight))

    def layer_norm_backward(dy: Tensor, x: Tensor, rows: slice, *wanted: bool) -> tuple[Tensor, ...]:
        native = torch.ops.aten.native_layer_norm_backward.default
        return native(dy, x, weight.shape, means[rows], scales[rows], weight, bias, wanted)

    at_once = not is_rms_norm and dtotal is None and total.dtype == dout.dtype and _has_mixed_kernel(total, weight)
    if not at_once:
        dx = total.new_empty(total.shape, dtype=ctx.dx_dtype)
    else:
        dx = layer_norm_backward(dout.contiguous(), total, slice(None), True, False, False)[0]
        if not any(ctx.needs_input_grad[2:4]):
            return dx, dweight, dbias
    totals = widened(total, weight.dtype) if is_rms_norm or total.dtype != weight.dtype else None
    for rows, dy in widened(dout, weight.dtype):
        x = total[rows] if totals is None else next(totals)[1]
        if is_rms_norm:
            found = _rms_backward(dy, x, scales[rows], weight, bias is not None)
        else:
            found = layer_norm_backward(dy, x, rows, not at_once, True, bias is not None)
        if not at_once:
            dx[rows] = found[0] if dtotal is None else found[0].add_(dtotal[rows])
        dweight += found[1]
        if bias is not None:
            dbias += found[2]
    return dx, dweight, dbias


def _rms_backward(dy: Tensor, x: Tensor, scale: Tensor, weight: Tensor, has_bias: bool) -> tuple[Any, ...]:
    """The gradients of x, the weight and the bias. It overwrites dy and x."""
    product = x.mul_(scale) * dy
    dweight, dbias = product.sum(0), dy.sum(0) if has_bias else None
    along = product.mul_(weight).sum(1, keepdim=True)
    return dy.mul_(weight).addcmul_(x, along, value=-1 / len(weight)).mul_(scale), dweight, dbias
