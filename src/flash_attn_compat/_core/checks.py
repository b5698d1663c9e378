"""Checks of one argument. Each error names the argument, what came and what was wanted."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
MAX_SEQUENCES = 2**24
MAX_SEQLEN = 2**30
MAX_HEADS = 2**16
MAX_HEAD_DIM = 2**13


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; it must be a tensor")


def check_device(name: str, tensor: Any, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on q's device, {device}")


def check_dtype(name: str, tensor: Any, dtypes: Collection[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")


def check_shape(name: str, tensor: Any, **axes: int | tuple[int, ...] | None) -> None:
    """Each keyword names an axis and gives its size, its possible sizes, or None for any."""
    shape = tensor.shape
    if len(shape) != len(axes) or not all(map(_allows, axes.values(), shape)):
        wanted = (axis if sizes is None else f"{axis} = {_either(sizes)}" for axis, sizes in axes.items())
        raise ValueError(f"{name} has shape {tuple(shape)}; it must be ({', '.join(wanted)})")


def check_exactly(name: str, tensor: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    check_device(name, tensor, device)
    check_dtype(name, tensor, (dtype,))
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def _allows(sizes: int | tuple[int, ...] | None, size: int) -> bool:
    if not isinstance(sizes, tuple):
        return sizes is None or size == sizes
    return any(size == one for one in sizes)  # torch.compile's `in` never finds a constant among symbolic sizes


def _either(sizes: int | tuple[int, ...]) -> str:
    return " or ".join(map(str, dict.fromkeys(sizes))) if isinstance(sizes, tuple) else str(sizes)


def check_offsets_shape(name: str, offsets: Any) -> None:
    """For the `cu_seqlens` that sets the batch size."""
    if len(offsets.shape) != 1 or offsets.shape[0] < 1:
        raise ValueError(f"{name} has shape {tuple(offsets.shape)}; it must be (batch + 1,)")


def check_scale(name: str, scale: Any, shape: Sequence[int]) -> None:
    check_dtype(name, scale, FLOATS)
    omitted = len(shape) - len(scale.shape)  # leading axes
    if omitted < 0 or any(n != 1 and n != full for n, full in zip(scale.shape, shape[omitted:], strict=True)):
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; it must broadcast to {tuple(shape)}")


def check_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name} is {value}; it must be from {low} to {high}")


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if type(value) is int:
        return float(value)
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which it cannot get; it must be a constant")
    _check_single(name, value, "a number")
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if type(value) is not bool and isinstance(value, Tensor):
        _check_single(name, value, "True or False")
    return True if value else False  # noqa: SIM210 - torch 2.6 cannot compile bool() of a symbolic integer


def _check_single(name: str, value: Any, wanted: str) -> None:
    if prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} has shape {tuple(value.shape)}; it must be {wanted}")


def integer(name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return int(value) if type(value) is bool else value  # type: ignore[return-value]
    exact = number(name, value)
    if not exact.is_integer():
        raise ValueError(f"{name} is {value!r}; it must be a whole number")
    return int(exact)
