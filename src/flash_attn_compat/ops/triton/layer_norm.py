"""Dropout, the residual sum and LayerNorm or RMSNorm in one call, under the names of upstream's Triton kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.checks import FLOATS, check_dtype, check_shape, check_tensor
from ..._core.dispatch.buffers import check_writable, overlaps, shared_memory
from ..._core.dispatch.tensors import runs_eagerly
from ..._core.mirror.left_out import left_out
from .._norm import check_input, check_like, dropout_add, normalize
from .._overwrite import overwrite

__all__ = [
    "LayerNormFn",
    "LayerNormLinearFn",
    "RMSNorm",
    "layer_norm_fn",
    "layer_norm_linear_fn",
    "layer_norm_ref",
    "rms_norm_fn",
    "rms_norm_ref",
]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """The norm of dropout(x * rowscale) + dropout(x1) + residual. `zero_centered_weight` adds 1 to the weights.

    Returns the result, then a second one with `weight1`, then the sum with `prenorm`, then with `return_dropout_mask`
    what dropout kept of x and of x1, each None if there was no dropout. The sum has the dtype of `residual`, or
    without one, fp32 if `residual_in_fp32` and else x's. `out` and `residual_out` receive the result and the sum.
    """
    terms = dropout_add(x, residual, dropout_p, residual_in_fp32, x1=x1, rowscale=rowscale)
    if weight1 is None and bias1 is not None:
        raise ValueError("bias1 is given without weight1; a second norm needs its weight")
    if out is not None or residual_out is not None:
        _check_buffers(x, out=out, residual_out=residual_out)
        if residual_out is not None:
            terms = terms._replace(stream_dtype=residual_out.dtype)
        if terms.x is x and (torch.is_grad_enabled() or (prenorm and residual is None)):
            terms = terms._replace(x=x.clone())  # a buffer may be x itself, which is still needed
    options: dict[str, Any] = {"zero_centered_weight": zero_centered_weight}
    options["dtype"] = out_dtype if out is None else out.dtype
    normed, stream = normalize(terms, weight, bias, eps, is_rms_norm, prenorm or residual_out is not None, **options)
    results: list[Any] = [normed]
    if weight1 is not None:
        results.append(normalize(terms, weight1, bias1, eps, is_rms_norm, names=("weight1", "bias1"), **options)[0])
    if residual_out is not None and stream is not None:
        stream = overwrite(residual_out, stream)
    if out is not None:
        results[0] = overwrite(out, normed)
    results += [stream] if prenorm else []
    results += [terms.mask, terms.mask1] if return_dropout_mask else []
    return results[0] if len(results) == 1 else tuple(results)


def _check_buffers(x: Tensor, **buffers: Tensor | None) -> None:
    given = {name: buffer for name, buffer in buffers.items() if buffer is not None}
    for name, buffer in given.items():
        check_like(name, buffer, x)
        check_dtype(name, buffer, FLOATS)
        if buffer.requires_grad and buffer.is_leaf and torch.is_grad_enabled():
            raise ValueError(f"{name} is a leaf that requires a gradient; it cannot be written in place")
    if runs_eagerly(given.values()):
        for name, buffer in given.items():
            check_writable(name, buffer)
        for names in overlaps(given):
            raise shared_memory(*names)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm`."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        zero_centered_weight, is_rms_norm=True, return_dropout_mask=return_dropout_mask,
        out_dtype=out_dtype, out=out, residual_out=residual_out,
    )  # fmt: skip


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """`layer_norm_fn`, then a linear layer in x's dtype or autocast's."""
    terms = dropout_add(x, residual, 0.0, residual_in_fp32)
    check_tensor("linear_weight", linear_weight)
    check_shape("linear_weight", linear_weight, out_features=None, hidden_size=x.shape[-1])
    normed, stream = normalize(
        terms, norm_weight, norm_bias, eps, is_rms_norm, prenorm, names=("norm_weight", "norm_bias")
    )
    bias = None if linear_bias is None else linear_bias.to(x.dtype)
    out = nn.functional.linear(normed, linear_weight.to(x.dtype), bias)
    return (out, stream) if prenorm else out


def _reference(
    is_rms_norm: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    zero_centered_weight: bool = False,
    dropout_mask: Tensor | None = None,
    dropout_mask1: Tensor | None = None,
    upcast: bool = False,
) -> Any:
    """`layer_norm_fn` with the dropout masks as arguments. `upcast` computes in fp32."""
    check_input("x", x)
    dtype = torch.float32 if upcast else x.dtype

    def drop(x: Tensor, mask: Tensor | None) -> Tensor:
        x = x.to(dtype)
        return nn.functional.dropout(x, dropout_p) if mask is None or not dropout_p else x * mask / (1 - dropout_p)

    return layer_norm_fn(
        drop(x, dropout_mask), weight, bias, None if residual is None else residual.to(dtype),
        None if x1 is None else drop(x1, dropout_mask1), weight1, bias1, eps, rowscale=rowscale, prenorm=prenorm,
        zero_centered_weight=zero_centered_weight, is_rms_norm=is_rms_norm, out_dtype=x.dtype,
    )  # fmt: skip


layer_norm_ref = partial(_reference, False)
rms_norm_ref = partial(_reference, True)


class RMSNorm(nn.Module):
    bias: None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps,
            dropout_p=self.drop.p if self.training and self.drop is not None else 0.0,
            prenorm=prenorm, residual_in_fp32=residual_in_fp32, zero_centered_weight=self.zero_centered_weight,
        )  # fmt: skip


# Upstream's autograd functions, for callers of `.apply`. PyTorch differentiates ours by itself.
class LayerNormFn:
    apply = staticmethod(layer_norm_fn)


class LayerNormLinearFn:
    apply = staticmethod(layer_norm_linear_fn)


_layer_norm_fwd = left_out("_layer_norm_fwd", "it launches a Triton kernel; call layer_norm_fn")
_layer_norm_bwd = left_out("_layer_norm_bwd", "it launches a Triton kernel; layer_norm_fn has gradients")
