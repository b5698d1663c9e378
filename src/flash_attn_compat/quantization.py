"""To and from quantised KV caches."""

import torch
from torch import Tensor

from ._core.attention.quantization import (
    QUANTIZED,
    decode,
    encode,
    fit_scale,
    largest_magnitude,
    unpacked_shape,
    without_storable_nan,
)
from ._core.checks import FLOATS, check_dtype, check_scale
from ._core.dispatch import torch_private
from ._core.dispatch.tensors import check_readable, runs_eagerly

__all__ = ["dequantize_kv", "quantize_kv"]

_DTYPES = {form.name: dtype for dtype, form in QUANTIZED.items()}
# Which of the axes (..., token, head, channel) share one scale. -3 stands for the token axis and all before it.
_SHARED_AXES = {"tensor": (-3, -2, -1), "head": (-3, -1), "channel": (-3,), "token": (-1,)}
_PIECE, _MOST_PIECES = 2**19, 32  # in elements, and for a large cache
_EMPTY = 'x is empty or all zeros, so no shared scale can be fitted to it; use granularity="token", or pass scale'
_NOT_FINITE = 'x holds NaN or infinity, which a shared scale cannot mark; use "token", or set unused slots to zero'


def quantize_kv(
    x: Tensor, dtype: str | torch.dtype = "int8", granularity: str = "token", *, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Quantise keys or values of shape (..., tokens, heads, head_dim), and return (stored, scale).

    dtype: "int8", "int4" or "fp8", or the storage dtype: torch.int8, torch.int32 or torch.float8_e4m3fn.
    granularity: one scale for each "token" and head, each "channel" of a head, each "head", or the whole "tensor".
        Only "token" suits a cache that starts empty, because an append sets those scales and keeps the others.
    scale: a calibrated scale to use, whose shape then sets the granularity. Values beyond its range saturate.
    """
    storage = _DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    if storage is None or storage not in QUANTIZED:
        raise ValueError(f"dtype is {dtype!r}; it must be one of {', '.join(map(repr, _DTYPES))}")
    if granularity not in _SHARED_AXES:
        raise ValueError(f"granularity is {granularity!r}; it must be one of {', '.join(map(repr, _SHARED_AXES))}")
    check_readable("x", x)
    check_dtype("x", x, FLOATS)
    if x.dim() < 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (..., tokens, heads, head_dim)")
    if storage == torch.int32 and x.shape[-1] % 8:
        raise ValueError(f"x has head_dim {x.shape[-1]}; int4 needs a multiple of 8")
    # In pieces along the longest token axis, since the fp32 temporaries of a whole cache are several times its size.
    along, count = -3, 1
    if not torch.compiler.is_compiling() and x.numel() > _PIECE:
        along, count = max(range(-x.dim(), -2), key=x.size), min(-(-x.numel() // _PIECE), _MOST_PIECES)
    pieces = x.detach().tensor_split(count, along)
    if scale is None:
        shared = [axis for axis in range(-x.dim(), 0) if max(axis, -3) in _SHARED_AXES[granularity]]
        # Allocated first: small results that outlive each piece's temporaries would keep malloc from reusing those.
        largest = x.new_zeros([1 if axis in shared else x.size(axis) for axis in range(-x.dim(), 0)], dtype=torch.float)
        targets = [largest] * count if along in shared else largest.tensor_split(count, along)
        for target, piece in zip(targets, pieces, strict=True):
            piece = piece if granularity == "token" else without_storable_nan(piece, storage)
            target.copy_(target.maximum(largest_magnitude(piece, shared)))
        if granularity != "token":
            _require(largest.isfinite().all(), _NOT_FINITE)
            _require(largest.any(), _EMPTY)
            largest = largest.where(largest > 0, largest.amax())  # later tokens may use what these leave at zero
        scale = fit_scale(largest, storage)
    else:
        finite = [without_storable_nan(piece, storage).isfinite().all() for piece in pieces]
        _require(torch.stack(finite).all(), _NOT_FINITE)
    _check_scale(scale, x, x.shape)
    scales = scale.expand(*x.shape[:-1], -1 if scale.dim() else 1).tensor_split(count, along)
    stored = x.new_empty(*x.shape[:-1], x.shape[-1] // (8 if storage == torch.int32 else 1), dtype=storage)
    for target, piece, piece_scale in zip(stored.tensor_split(count, along), pieces, scales, strict=True):
        target.copy_(encode(piece, piece_scale.detach(), storage))
    return stored, scale


def dequantize_kv(stored: Tensor, scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that a quantised cache stands for: stored * scale."""
    check_readable("stored", stored)
    check_dtype("stored", stored, QUANTIZED)
    _check_scale(scale, stored, unpacked_shape(stored))
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}; it must be {' or '.join(map(str, FLOATS))}")
    return decode(stored, scale, dtype)


def _require(condition: Tensor, message: str) -> None:
    if not runs_eagerly((condition,)):
        torch_private.assert_in_graph(condition, message)
    elif not condition:
        raise ValueError(message)


def _check_scale(scale: Tensor, values: Tensor, shape: tuple[int, ...]) -> None:
    check_readable("scale", scale)
    check_scale("scale", scale, shape)
    if scale.device != values.device and not (scale.is_cpu and scale.dim() == 0):
        raise ValueError(f"scale is on {scale.device}; it must be on the device of the values, {values.device}")
