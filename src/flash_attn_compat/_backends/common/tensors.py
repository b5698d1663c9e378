"""Tensors in the form that kernels take. Each function returns its argument where that already has the form."""

from math import gcd

import torch
from torch import Tensor

VECTOR_BYTES = 16  # what a GPU's kernels load at once


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def widened(x: Tensor, channels: int) -> Tensor:
    """With at least this many channels. The added ones are zeros, which change no score."""
    return x if x.shape[-1] >= channels else torch.nn.functional.pad(x, (0, channels - x.shape[-1]))


def narrowed(x: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """Undoes `widened`, and is contiguous."""
    return x.narrow(-1, 0, channels).to(dtype).contiguous()


def is_aligned(x: Tensor, alignment: int = VECTOR_BYTES) -> bool:
    """Whether every row of channels is contiguous and starts at a multiple of `alignment` bytes."""
    *strides, last = x.stride()
    repeats_rows = 0 in strides[-2:]  # matrix products take no stride of zero
    return last == 1 and not repeats_rows and gcd(x.storage_offset(), *strides) * x.itemsize % alignment == 0


def aligned(x: Tensor, alignment: int = VECTOR_BYTES) -> Tensor:
    return x if is_aligned(x, alignment) else x.clone(memory_format=torch.contiguous_format)


def compact(x: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """For indices and other small tensors. `contiguous` would leave the stride of a single element as it is."""
    if x.dtype is dtype and x.stride(-1) == 1:
        return x
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)
