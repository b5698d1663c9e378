"""Dropout, the residual sum and normalisation: the implementation behind each of upstream's norms."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import FLOATS, check_dtype, check_shape, check_tensor
from ._blocks import cast, repays_blocks, wide
from ._norm_blocks import AddNorm, formula


class Terms(NamedTuple):
    """A sum that has yet to be taken. It is never rounded before it is normalised."""

    x: Tensor
    residual: Tensor | None
    dtype: torch.dtype  # of the caller's x
    stream_dtype: torch.dtype  # in which the sum is returned
    mask: Tensor | None = None  # what dropout kept of x
    mask1: Tensor | None = None  # and of x1


def dropout_add(
    x: Tensor,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    residual_in_fp32: bool = False,
    *,
    x1: Tensor | None = None,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    name: str = "x",
) -> Terms:
    """dropout(x * rowscale * layerscale) + dropout(x1) + residual. `name` is what the caller calls x."""
    check_input(name, x)
    if None is residual is x1 is rowscale is layerscale and not dropout_p and not residual_in_fp32:
        return Terms(x, None, x.dtype, x.dtype)
    check_like("residual", residual, x)
    check_like("x1", x1, x)
    check_channels("layerscale", layerscale, x)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be at least 0 and less than 1")
    dtype, mask, mask1 = x.dtype, None, None
    stream_dtype = residual.dtype if residual is not None else wide(dtype) if residual_in_fp32 else dtype
    if dropout_p or not None is x1 is rowscale is layerscale:
        x = cast(x, wide(torch.promote_types(dtype, stream_dtype)))
    if rowscale is not None:
        _check_beside("rowscale", rowscale, x)
        if rowscale.numel() != prod(x.shape[:-1]):
            raise ValueError(f"rowscale has shape {tuple(rowscale.shape)}; it must be {tuple(x.shape[:-1])}")
        x = x * rowscale.reshape(*x.shape[:-1], 1)
    if layerscale is not None:
        x = x * layerscale
    if dropout_p:
        x, mask = _dropout(x, dropout_p)
        if x1 is not None:
            x1, mask1 = _dropout(cast(x1, x.dtype), dropout_p)
    return Terms(x if x1 is None else x + x1, residual, dtype, stream_dtype, mask, mask1)


def _dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The result and the mask. Only CUDA fuses `native_dropout`, and MPS lacks it in earlier releases."""
    if x.is_cuda:
        return torch.native_dropout(x, p, True)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * mask).mul_(1 / (1 - p)), mask


def normalize(
    terms: Terms,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    is_rms_norm: bool,
    prenorm: bool = False,
    *,
    dtype: torch.dtype | None = None,
    zero_centered_weight: bool = False,
    names: tuple[str, str] = ("weight", "bias"),
) -> tuple[Tensor, Tensor | None]:
    """LayerNorm or RMSNorm of the sum over its last axis, in `dtype` or x's. With `prenorm`, also the sum."""
    x, residual, dtype = terms.x, terms.residual, dtype or terms.dtype
    check_tensor(names[0], weight)
    check_channels(names[0], weight, x)
    check_channels(names[1], bias, x)
    if zero_centered_weight:
        weight = cast(weight, wide(weight.dtype)) + 1
    trains = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    # PyTorch's kernels compute in fp32 too, but the CPU's sums LayerNorm's parameters' gradients in x's dtype.
    as_given = (
        residual is None
        and x.dtype == weight.dtype == dtype
        and (bias is None or (bias.dtype == dtype and not is_rms_norm))
        and (is_rms_norm or not (trains and x.is_cpu))
    )
    if not as_given:
        exact = torch.float64 if torch.float64 in (x.dtype, terms.stream_dtype, weight.dtype) else torch.float32
        weight, bias = cast(weight, exact), None if bias is None else cast(bias, exact)
    # PyTorch's RMSNorm is not fused on the CPU.
    if (x.dtype != weight.dtype or (is_rms_norm and x.is_cpu)) and repays_blocks(x, residual, weight, bias):
        weight, sum_dtype = cast(weight, wide(weight.dtype)), None
        if residual is not None and torch.is_grad_enabled() and (trains or x.requires_grad or residual.requires_grad):
            sum_dtype = weight.dtype  # the backward pass works from it, and a rounded sum may have lost its variance
        elif residual is not None and prenorm:
            sum_dtype = terms.stream_dtype
        rows = [term if term is None else term.reshape(-1, len(weight)) for term in (x, residual)]
        out, total = AddNorm.apply(*rows, weight, bias, eps, is_rms_norm, dtype, sum_dtype)
        out, total = out.view(x.shape), x if total is None else total.view(x.shape)
    else:
        total = cast(x, weight.dtype) if residual is None else cast(x, weight.dtype) + residual
        out = cast(formula(total, weight, bias, eps, is_rms_norm), dtype)
    if residual is None and x.dtype == terms.stream_dtype:
        total = x
    return out, cast(total, terms.stream_dtype) if prenorm else None


def check_input(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    check_dtype(name, x, FLOATS)
    if x.dim() == 0:
        raise ValueError(f"{name} has shape (); it must be (..., hidden_size)")


def check_like(name: str, tensor: Tensor | None, x: Tensor) -> None:
    if tensor is not None:
        _check_beside(name, tensor, x)
        if tensor.shape != x.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be the input's, {tuple(x.shape)}")


def check_channels(name: str, tensor: Tensor | None, x: Tensor) -> None:
    if tensor is not None:
        _check_beside(name, tensor, x)
        if tensor.shape != x.shape[-1:]:
            check_shape(name, tensor, hidden_size=x.shape[-1])


def _check_beside(name: str, tensor: Tensor, x: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on the input's device, {x.device}")
