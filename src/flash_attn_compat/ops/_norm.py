"""Dropout, the residual sum and normalisation: the implementation behind each of upstream's norms."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.checks import FLOATS, check_dtype, check_shape, check_tensor


class Summed(NamedTuple):
    total: Tensor  # in the widest dtype of its terms
    residual: Tensor  # the same, in the dtype of the residual stream
    mask: Tensor | None  # what dropout kept of x
    mask1: Tensor | None  # and of x1


def dropout_add(
    x: Tensor,
    residual: Tensor | None,
    dropout_p: float,
    residual_in_fp32: bool,
    *,
    x1: Tensor | None = None,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    name: str = "x",
) -> Summed:
    """dropout(x * rowscale * layerscale) + dropout(x1) + residual. `name` is what the caller calls x."""
    check_input(name, x)
    if None is residual is x1 is rowscale is layerscale and not dropout_p and not residual_in_fp32:
        return Summed(x, x, None, None)
    check_like("residual", residual, x)
    check_like("x1", x1, x)
    check_channels("layerscale", layerscale, x)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be at least 0 and less than 1")
    if residual is not None:
        stream_dtype = residual.dtype
    else:
        stream_dtype = torch.promote_types(x.dtype, torch.float32) if residual_in_fp32 else x.dtype

    total, mask, mask1 = cast(x, torch.promote_types(x.dtype, stream_dtype)), None, None
    if rowscale is not None:
        _check_beside("rowscale", rowscale, x)
        if rowscale.numel() != prod(x.shape[:-1]):
            raise ValueError(f"rowscale has shape {tuple(rowscale.shape)}; it must be {tuple(x.shape[:-1])}")
        total = total * rowscale.reshape(*x.shape[:-1], 1)
    if layerscale is not None:
        total = total * layerscale
    if dropout_p > 0:
        total, mask = _dropout(total, dropout_p)
        if x1 is not None:
            x1, mask1 = _dropout(cast(x1, total.dtype), dropout_p)
    for term in x1, residual:
        if term is not None:
            total = total + term
    return Summed(total, cast(total, stream_dtype), mask, mask1)


def _dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The result and the mask. Only CUDA fuses `native_dropout`, and MPS lacks it in earlier releases."""
    if x.is_cuda:
        return torch.native_dropout(x, p, True)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (1 / (1 - p)), mask


def normalize(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    is_rms_norm: bool,
    dtype: torch.dtype,
    *,
    zero_centered_weight: bool = False,
    names: tuple[str, str] = ("weight", "bias"),
) -> Tensor:
    """LayerNorm or RMSNorm over the last axis, in `dtype`. x and the parameters may differ in dtype."""
    check_tensor(names[0], weight)
    check_channels(names[0], weight, x)
    check_channels(names[1], bias, x)
    if zero_centered_weight:
        weight = cast(weight, torch.promote_types(weight.dtype, torch.float32)) + 1
    common = x.dtype if x.dtype == weight.dtype else torch.promote_types(x.dtype, weight.dtype)
    weight, bias = cast(weight, common), None if bias is None else cast(bias, common)
    if is_rms_norm:
        out = F.rms_norm(cast(x, common), weight.shape, weight, eps)
        return cast(out if bias is None else out + bias, dtype)
    # Only the CPU's kernel takes half-precision input with fp32 parameters.
    if not (x.is_cpu and common == torch.float32 and x.dtype == dtype):
        x = cast(x, common)
    return cast(F.layer_norm(x, weight.shape, weight, bias, eps), dtype)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, whose own cost is as much as a decoding step's whole norm."""
    return x if x.dtype == dtype else x.to(dtype)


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
