"""The residual sum and the norm, as a formula and a block of rows at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._blocks import cast, formula_gradients, needs_formula, widened


def formula(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, is_rms_norm: bool) -> Tensor:
    """The three tensors have one dtype."""
    if not is_rms_norm:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    out = F.rms_norm(x, weight.shape, weight, eps)
    return out if bias is None else out + bias


class AddNorm(torch.autograd.Function):
    """The norm of x + residual (rows, width), computed in the dtype of the weight and the bias.

    Returns it in `dtype`, and the sum in `sum_dtype`. The backward pass works from that sum, as upstream's does.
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
        out = x.new_empty(x.shape, dtype=dtype)
        total = None if sum_dtype is None else x.new_empty(x.shape, dtype=sum_dtype)
        means, scales = weight.new_empty(2, len(x), 1)
        residuals = None if residual is None else widened(residual, weight.dtype)
        for rows, block in widened(x, weight.dtype):
            if residuals is not None:
                block.add_(next(residuals)[1])
            if total is not None:
                total[rows] = block
            if is_rms_norm:
                scale = torch.linalg.vector_norm(block, dim=1, keepdim=True, out=scales[rows])
                block.mul_(scale.square_().div_(x.shape[1]).add_(eps).rsqrt_())
                out[rows] = block.mul_(weight) if bias is None else torch.addcmul(bias, block, weight, out=block)
            else:
                out[rows], means[rows], scales[rows] = torch.native_layer_norm(block, weight.shape, weight, bias, eps)
        ctx.save_for_backward(x if total is None else total, weight, bias, means, scales)
        ctx.options, ctx.dtype = (eps, is_rms_norm), dtype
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
            dx, (dweight, dbias) = total.new_empty(total.shape), weight.new_zeros(2, len(weight))
            for (rows, x), (_, dy) in zip(widened(total, weight.dtype), widened(dout, weight.dtype), strict=True):
                if ctx.options[1]:
                    found = _rms_backward(dy, x, scales[rows], weight, bias is not None)
                else:
                    found = torch.ops.aten.native_layer_norm_backward.default(
                        dy, x, weight.shape, means[rows], scales[rows], weight, bias, (True, True, bias is not None)
                    )
                dx[rows] = found[0] if dtotal is None else found[0].add_(x.copy_(dtotal[rows]))
                dweight += found[1]
                if bias is not None:
                    dbias += found[2]
        gradients = zip((dx, dx, dweight, dbias), ctx.needs_input_grad, strict=False)
        return *(gradient if needed else None for gradient, needed in gradients), None, None, None, None


def _rms_backward(dy: Tensor, x: Tensor, scale: Tensor, weight: Tensor, has_bias: bool) -> tuple[Any, ...]:
    """The gradients of x, the weight and the bias. It overwrites dy and x."""
    product = x.mul_(scale) * dy
    dweight, dbias = product.sum(0), dy.sum(0) if has_bias else None
    along = product.mul_(weight).sum(1, keepdim=True)
    return dy.mul_(weight).addcmul_(x, along, value=-1 / len(weight)).mul_(scale), dweight, dbias
