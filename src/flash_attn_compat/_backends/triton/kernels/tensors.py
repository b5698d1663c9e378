"""How tensors and sizes reach a kernel, and how it reads and writes them.

Triton compiles a kernel anew when an integer in a tuple becomes 1, or starts or stops being a multiple of 16. Sizes and
strides are therefore *packed*, which means multiplied by 16, so that new lengths need no new compilation.
"""

from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# A value that is compiled in. Triton finds its kernel sooner when it meets the same object again.
static = lru_cache(maxsize=None, typed=True)(tl.constexpr)


def pack(size: int) -> int:
    return size << 4


@triton.jit
def unpack(size: tl.tensor) -> tl.tensor:
    return (size >> 4).to(tl.int32)


class Tokens(NamedTuple):
    """A tensor (row, token, head, channel). A packed tensor has a single row, and the rows of a paged one are pages."""

    base: Any
    row_stride: Any  # this and the next two are packed, and count units
    token_stride: Any
    head_stride: Any
    channel_stride: Any
    unit: tl.constexpr  # elements. It tells the compiler how wide a load may be
    channels: tl.constexpr
    padded: tl.constexpr  # the channels of a tile


class Table(NamedTuple):
    """A small tensor (sequence, column)."""

    base: Any
    row_stride: Any  # both are packed
    column_stride: Any


class Vector(NamedTuple):
    base: Any
    stride: Any


def as_tokens(x: Tensor, least: int = 16) -> Tokens:
    """A tile has at least `least` channels. A matrix product needs 16."""
    *outer, channel_stride = strides_of(x, 4)
    channels = x.shape[-1] if x.dim() else 1
    unit = gcd(16 // x.itemsize, channels, *outer)
    padded = max(power_of_two(channels), least // 8 if x.dtype == torch.int32 else least)  # an int32 holds eight
    row, token, head = (pack(stride // unit) for stride in outer)
    return Tokens(x, row, token, head, channel_stride, *map(static, (unit, channels, padded)))


def as_table(x: Tensor | None) -> Table | None:
    return None if x is None else Table(x, *map(pack, strides_of(x, 2)))


def as_vector(x: Tensor | None) -> Vector | None:
    return None if x is None else Vector(x, x.stride(0))


def strides_of(x: Tensor, axes: int) -> list[int]:
    """The strides of x, broadcast to this many axes."""
    return [0] * (axes - x.dim()) + [
        stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)
    ]


def power_of_two(size: int) -> int:
    """The least that is no smaller."""
    return 1 << (size - 1).bit_length()


class Place(NamedTuple):
    """Where the lines of a tile lie in a tensor. `token` and `mask` are vectors; the others may be scalars."""

    row: Any
    token: Any
    head: Any
    mask: Any  # lines outside it read as zero, and are not written


@triton.jit
def own_part(at: Place) -> Place:
    """Where the launch grid's second axis splits a sum, the parts have `head * splits + split` for a head."""
    return Place(at.row, at.token, at.head * tl.num_programs(1) + tl.program_id(1), at.mask)


@triton.jit
def addresses(x: Tokens, at: Place) -> tl.tensor:
    """Of each line's first channel."""
    units = at.row.to(tl.int64) * (x.row_stride >> 4) + at.head.to(tl.int64) * (x.head_stride >> 4)
    return x.base + (units + at.token.to(tl.int64) * (x.token_stride >> 4)) * x.unit


@triton.jit
def _tile(x: Tokens, at: Place) -> tuple[tl.tensor, tl.tensor]:
    channel = tl.arange(0, x.padded)[None, :]
    mask = at.mask[:, None]
    if x.channels < x.padded:
        mask = mask & (channel < x.channels)
    return addresses(x, at)[:, None] + channel.to(tl.int64) * x.channel_stride, mask


@triton.jit
def load_tile(x: Tokens, at: Place) -> tl.tensor:
    pointers, mask = _tile(x, at)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_tile(x: Tokens, at: Place, tile: tl.tensor) -> None:
    pointers, mask = _tile(x, at)
    tl.store(pointers, tile.to(x.base.dtype.element_ty), mask=mask)


@triton.jit
def load_column(x: Tokens, at: Place) -> tl.tensor:
    """From a tensor with one channel."""
    return tl.load(addresses(x, at), mask=at.mask, other=0.0).to(tl.float32)


@triton.jit
def store_column(x: Tokens, at: Place, column: tl.tensor) -> None:
    tl.store(addresses(x, at), column, mask=at.mask)


@triton.jit
def entry(x: Table, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The address of one."""
    return x.base + (row.to(tl.int64) * (x.row_stride >> 4) + column.to(tl.int64) * (x.column_stride >> 4))


@triton.jit
def item(x: Vector, index: tl.tensor) -> tl.tensor:
    return tl.load(x.base + index.to(tl.int64) * x.stride)
