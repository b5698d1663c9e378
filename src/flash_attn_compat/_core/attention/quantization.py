"""The int8, int4 and fp8 formats of a KV cache. Users store these: docs/kv-cache.md fixes the format."""

from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..dispatch.tensors import runs_eagerly
from .indexing import Index, take


class Format(NamedTuple):
    name: str
    lowest: int
    highest: int


# By storage dtype.
QUANTIZED = {
    torch.int8: Format("int8", -128, 127),
    torch.int32: Format("int4", -8, 7),
    torch.float8_e4m3fn: Format("fp8", -448, 448),
}
_HALF_SUBNORMAL = 2**-25  # of fp16. Adding it rounds a tiny scale up, and never to zero


def unpacked_shape(stored: Any) -> tuple[int, ...]:
    return (*stored.shape[:-1], stored.shape[-1] * (8 if stored.dtype == torch.int32 else 1))


def indexable(stored: Tensor) -> Tensor:
    """Few devices can index fp8, so it is viewed as int8."""
    return stored.view(torch.int8) if stored.dtype == torch.float8_e4m3fn else stored


def without_repeats(scale: Tensor, axes: int = 4) -> Tensor:
    """A view with this many axes, of size 1 wherever the scale is shared, be that by broadcasting or by `expand`."""
    scale = scale[(None,) * (axes - scale.dim())]
    return scale[tuple(slice(None if stride else 1) for stride in scale.stride())]


def scales_at(scale: Tensor, stored: Tensor, index: Index) -> Tensor:
    """The scales of `stored[index]`, in a shape that broadcasts to it. Nothing as large as `stored` is allocated."""
    scale, axes = without_repeats(scale, stored.dim()), len(index)
    if all(size == 1 for size in scale.shape[:axes]):
        return scale[(0,) * axes]
    return take(scale.expand(*stored.shape[:axes], *scale.shape[axes:]), index)


def read_tokens(stored: Tensor, scale: Tensor | None, index: Index, dtype: torch.dtype) -> Tensor:
    """The values at an index into the token axes of k or v, and perhaps into their heads."""
    if scale is None:
        return take(stored, index).to(dtype)
    return decode(take(indexable(stored), index).view(stored.dtype), scales_at(scale, stored, index), dtype)


def decode(stored: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if stored.dtype in (torch.int32, torch.float8_e4m3fn) and stored.is_cpu and runs_eagerly([stored]):
        stored = _unpack_on_cpu(stored)
    elif stored.dtype == torch.int32:
        units, masks = _nibble_places(stored.device)
        nibbles = (stored[..., None] & masks).float().div_(units)
        signed = nibbles.add_(8).remainder_(16).sub_(8)
        stored = rearrange(signed, "... word nibble -> ... (word nibble)")
    exact = torch.promote_types(dtype, torch.float32)
    return (stored.to(exact) * scale.to(exact)).to(dtype)


def _unpack_on_cpu(stored: Tensor) -> Tensor:
    """PyTorch converts fp8 one element at a time there, and is as slow along an axis of eight nibbles."""
    codes = stored.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if stored.dtype == torch.int32:  # each nibble goes to the top of a byte of its own, whose shift extends the sign
        pairs = codes.short()
        pairs = (pairs & 15) << 4 | (pairs >> 4) << 12
        return (pairs.view(torch.int8) >> 4).view(unpacked_shape(stored))
    table = torch.arange(256, dtype=torch.uint8, device=stored.device).view(stored.dtype).float()
    return table.index_select(0, codes.int()).view(stored.shape)


def encode(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to nearest even and saturates, but infinity becomes NaN in fp8. A zero scale stores zeros."""
    _, lowest, highest = QUANTIZED[dtype]
    scale = scale.float()
    if dtype.is_floating_point:
        steps = (values.float().nan_to_num(torch.nan, torch.nan, torch.nan) / scale).clamp(lowest, highest)
        return steps.masked_fill_(scale == 0, 0).to(dtype)
    steps = (values.float() / scale.where(scale != 0, torch.inf)).clamp(lowest, highest).nan_to_num_().round_()
    if dtype == torch.int8:
        return steps.to(dtype)
    if steps.is_cpu and steps.numel() and runs_eagerly([steps]):  # as in `_unpack_on_cpu`
        pairs = steps.to(torch.int8).flatten().view(torch.int16)
        return (pairs & 15 | pairs >> 4 & 240).byte().view(dtype).view(*steps.shape[:-1], -1)
    units, masks = _nibble_places(values.device)
    nibbles = rearrange(steps.to(dtype), "... (word nibble) -> ... word nibble", nibble=8)
    return (nibbles * units & masks).sum(-1, dtype=torch.int32)


def _nibble_places(device: torch.device) -> tuple[Tensor, Tensor]:
    """The value of 1 in each nibble of a word, and its mask. An NPU would shift the words on its slow AICPU."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=device)
    return torch.ones_like(shifts) << shifts, torch.full_like(shifts, 15) << shifts


def largest_magnitude(values: Tensor, shared_axes: list[int]) -> Tensor:
    """The largest magnitude along these axes, in fp32. A NaN counts as infinite, so its scale makes it NaN again."""
    largest = values.float().abs()
    reduce = torch.amax if largest.numel() else torch.sum  # an empty axis has no maximum
    largest = reduce(largest, shared_axes, keepdim=True) if shared_axes else largest
    return largest.nan_to_num(nan=torch.inf, posinf=torch.inf)


def without_storable_nan(values: Tensor, stored: torch.dtype) -> Tensor:
    """What must be finite for a shared scale to hold these values. fp8 has a NaN of its own."""
    return values.nan_to_num(0, torch.inf, -torch.inf) if stored.is_floating_point else values


def fit_scale(largest: Tensor, stored: torch.dtype, dtype: torch.dtype = torch.float32) -> Tensor:
    """The scale that maps a largest magnitude to the format's top; 1 where all values are zero."""
    scale = (largest / QUANTIZED[stored].highest).where(largest > 0, 1)
    return (scale + _HALF_SUBNORMAL if dtype == torch.float16 else scale).to(dtype)


def own_scales(cache: Tensor, scale: Tensor | None) -> Tensor | None:
    """The scales as (row, slot, head or 1, channel or 1), if every slot has its own. New tokens then set theirs."""
    if scale is None or scale.dim() < 3:
        return None
    if scale.dim() < 4 or 0 in scale.stride():
        scale = without_repeats(scale)
    shape = scale.shape[:2]
    return scale if shape == cache.shape[:2] and shape != (1, 1) else None
