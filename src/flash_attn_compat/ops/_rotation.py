"""Rotary embedding through the CPU kernel, wherever that can take it."""

from typing import Any

import torch
from torch import Tensor

from .._core.attention import rotary
from .._core.dispatch.tensors import has_memory, is_traced
from ._blocks import has_values, may_use_function

_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`rotary.rotate`, without its fp32 copies of x."""
    if not (may_use_function(x, cos, sin) and _fits_kernel(x, cos, sin)):
        return rotary.rotate(x, cos, sin, interleaved)
    return (_Rotation.apply if x.requires_grad else _rotate)(x, cos, sin, interleaved)


def _fits_kernel(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (x.is_cpu and cos.is_cpu and sin.is_cpu and {x.dtype, cos.dtype, sin.dtype} <= _DTYPES):
        return False
    if not (has_memory(x) and has_memory(cos) and has_memory(sin)):
        return False
    shape, table = x.shape, cos.shape
    if cos.requires_grad or sin.requires_grad or table != sin.shape or not 1 < len(table) < len(shape) <= 4:
        return False
    return table[:-1] == shape[-1 - len(table) : -2] and 0 < 2 * table[-1] <= shape[-1] and 0 not in shape


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return (rotary.rotate if is_traced() else rotary.rotate_on_cpu)(x, cos, sin, interleaved)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotate(x, cos, sin, interleaved)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return (rotated if has_values(dout) else rotary.rotate)(dout, cos, -sin, ctx.interleaved), None, None, None
