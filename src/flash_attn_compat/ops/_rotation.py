"""Rotary embedding on the CPU, a block of tokens at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.attention.rotary import rotate
from ._blocks import cast, needs_formula, repays_blocks, rows_per_block, wide


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`rotate`, without its fp32 copies of the whole of x."""
    if x.is_cpu and repays_blocks(x, cos, sin) and not (cos.requires_grad or sin.requires_grad):
        tokens = x.shape[:-2]
        if cos.shape == sin.shape and tokens and cos.shape[:-1] in (tokens, tokens[-1:]) and cos.shape[-1]:
            return _Rotation.apply(x, cos, sin, interleaved)
    return rotate(x, cos, sin, interleaved)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        out, width = x.new_empty(x.shape), 2 * cos.shape[-1]
        dtype = wide(torch.promote_types(x.dtype, cos.dtype))
        out[..., width:] = x[..., width:]
        cos, sin = cast(cos, dtype), cast(sin, dtype)
        tables = [torch.complex(cos, sin)] if interleaved else [torch.cat([cos, cos], -1), sin]
        tables = [table.expand(*x.shape[:-2], -1).unsqueeze(-2) for table in tables]
        size, shape = min(rows_per_block(x, x.shape[-2] * width), x.shape[:-2].numel()), None
        buffers = x.new_empty(2, size * x.shape[-2] * width, dtype=dtype)
        for block, target, *table in _token_blocks(size, x[..., :width], out[..., :width], *tables):
            if block.shape != shape:
                shape = block.shape
                source, result = buffers[:, : block.numel()].unflatten(1, shape)
                (first, second), (new_first, new_second) = source.chunk(2, -1), result.chunk(2, -1)
                pairs = torch.view_as_complex(source.unflatten(-1, (-1, 2)))
            source.copy_(block)
            if interleaved:
                pairs.mul_(table[0])
            else:
                torch.mul(source, table[0], out=result)
                new_first.addcmul_(second, table[1], value=-1)
                new_second.addcmul_(first, table[1])
            target.copy_(source if interleaved else result)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return (rotate if needs_formula(dout) else rotated)(dout, cos, -sin, ctx.interleaved), None, None, None


def _token_blocks(size: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of up to `size` tokens from each of the tensors (..., heads, channels)."""
    per_row = tensors[0].shape[1:-2].numel()
    if per_row <= size:
        yield from zip(*(x.split(size // per_row) for x in tensors), strict=True)
    else:
        for row in zip(*tensors, strict=True):
            yield from _token_blocks(size, *row)
