"""Checks of the memory that a call writes to."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import check_exactly, check_tensor
from . import torch_private
from .tensors import PLAIN, check_memory, runs_eagerly

_Extent = tuple[torch.Size, tuple[int, ...], int]  # the shape, the strides and the size of an element
_ANY_ADDRESS = 2**62


def check_buffer(name: str, buffer: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    """For a tensor that the caller wants filled."""
    check_tensor(name, buffer)
    check_exactly(name, buffer, shape, dtype, device)
    if runs_eagerly((buffer,)):
        check_memory(name, buffer)
        check_writable(name, buffer)
    elif not torch.compiler.is_compiling() and torch_private.is_zero_tensor(buffer):
        raise ValueError(f"{name} stands for zeros and has no memory to write to; pass a clone of it")


def check_writable(name: str, x: Tensor) -> None:
    if not x.is_contiguous() and (problem := _repeats(x.shape, x.stride())):
        raise ValueError(f"{name} {problem}; writing to it needs memory for every element")
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made in inference mode; writing to it needs that mode too")


def overlaps(written: Mapping[str, Tensor], read: Mapping[str, Any] = {}) -> Iterator[tuple[str, str]]:
    """The pairs of names whose tensors have a byte in common, a written one first. Interleaved views have none."""
    spans: list[tuple[str, Tensor, int, int]] = []  # of the written ones' storages
    for name, x in (*written.items(), *read.items()):
        is_written = len(spans) < len(written)
        if not (is_written or (type(x) in PLAIN and x.layout is torch.strided and not torch_private.is_zero_tensor(x))):
            continue
        storage = x.untyped_storage()
        start = storage.data_ptr()
        end = start + storage.nbytes()
        for other_name, other, other_start, other_end in spans:
            # NumPy and DLPack give each view a storage of its own. On other devices, a pointer need not be an address.
            may_meet = start == other_start or (start < other_end and other_start < end and (x.is_cpu or x.is_cuda))
            if may_meet and _overlap(other, x):
                yield other_name, name
        if is_written:
            spans.append((name, x, start, end))


def shared_memory(name: str, other_name: str) -> ValueError:
    return ValueError(f"{name} overlaps {other_name}; it must have memory of its own")


def _overlap(a: Tensor, b: Tensor) -> bool:
    start, other_start = a.data_ptr(), b.data_ptr()
    extents = (a.shape, a.stride(), a.itemsize), (b.shape, b.stride(), b.itemsize)
    return bool(start and other_start) and _share_bytes(*extents, other_start - start)


@lru_cache(maxsize=256)
def _repeats(shape: torch.Size, strides: tuple[int, ...]) -> str | None:
    """In a view that slices or permutes a tensor, each axis steps over all that the finer ones span."""
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < span:
            return "overlaps itself" if stride else "is an expanded view"
        span += (size - 1) * stride
    return None


@lru_cache(maxsize=256)
def _share_bytes(first: _Extent, second: _Extent, gap: int) -> bool:
    return bool(np.shares_memory(_addresses(_ANY_ADDRESS, *first), _addresses(_ANY_ADDRESS + gap, *second)))


def _addresses(start: int, shape: torch.Size, strides: tuple[int, ...], itemsize: int) -> np.ndarray:
    """An array over these addresses. It must never be read."""
    interface = {"version": 3, "data": (start, True), "typestr": f"V{itemsize}", "shape": tuple(shape)}
    interface["strides"] = tuple(stride * itemsize for stride in strides)
    return np.asarray(SimpleNamespace(__array_interface__=interface))
