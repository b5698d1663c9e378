"""What a kernel may assume of its tensors: that they are plain memory, and that autocast leaves them alone."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from ..checks import check_tensor
from . import torch_private

PLAIN = (Tensor, Parameter)
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
Returned = TypeVar("Returned")


def runs_eagerly(tensors: Iterable[Any]) -> bool:
    """Whether a call may skip PyTorch's dispatcher: nothing traces or transforms it, and its tensors are plain."""
    return not is_traced() and all(map(is_plain, tensors))


def is_plain(x: Any) -> bool:
    return type(x) in PLAIN and not (x.is_meta or is_lazy(x))


def is_traced(by_modes: bool = True) -> bool:
    return (
        is_compiling()
        or (by_modes and torch_private.has_dispatch_mode() > 0)
        or (torch_private.has_function_mode() > 0 and torch_private.has_pre_dispatch_mode() > 0)
        or torch_private.in_func_transform()
        or torch_private.in_forward_mode()
        or torch_private.is_jit_tracing()
    )


def has_streams(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "is_current_stream_capturing")


def is_capturing(device: torch.device) -> bool:
    return has_streams(device) and getattr(torch, device.type).is_current_stream_capturing()


def is_lazy(x: Tensor) -> bool:
    """Whether the dispatcher must first make x's values: it is a negated view, or stands for zeros."""
    return x.is_neg() or torch_private.is_zero_tensor(x)


def has_tangent(tensors: Iterable[Tensor]) -> bool:
    return torch_private.in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def check_dense(name: str, x: Tensor) -> None:
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} has the layout {'nested' if x.is_nested else x.layout}; it must be a dense tensor")


def check_memory(name: str, x: Tensor) -> None:
    """A kernel would read past the storage of a tensor that offloading has freed."""
    if not has_memory(x):
        check_dense(name, x)
        held = x.untyped_storage().nbytes()
        raise ValueError(f"{name} needs more than the {held} bytes that its storage holds; it was freed or resized")


def has_memory(x: Any) -> bool:
    if x.layout is not torch.strided or x.is_nested:
        return False
    last = x.storage_offset()
    if x.is_contiguous():  # as every empty tensor is
        return x.nbytes + (last and last * x.itemsize) <= x.untyped_storage().nbytes() or not x.nbytes
    for size, stride in zip(x.shape, x.stride()):  # noqa: B905 - the keyword alone doubles the time
        last += (size - 1) * stride
    return (last + 1) * x.itemsize <= x.untyped_storage().nbytes()


def check_readable(name: str, x: Any) -> None:
    """For an argument that PyTorch's operators read before `Op.plan` sees it. They crash on freed storage too."""
    check_tensor(name, x)
    if not is_traced() and type(x) in PLAIN and not (x.is_meta or torch_private.is_zero_tensor(x)):
        check_memory(name, x)
    else:
        check_dense(name, x)


def autocast_name(q: Tensor) -> str:
    """Whose autocast applies. The redirection of CUDA replaces this, because there the CPU has two."""
    return "cpu" if q.is_cpu else q.device.type


def autocast_dtype(q: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives attention on q's device, or None if autocast is off there."""
    name = autocast_name(q)
    # torch 2.6 cannot compile the question. Of the devices that a compiler meets, only meta has no autocast.
    available = name == "cpu" or (not q.is_meta if is_compiling() else torch.amp.is_autocast_available(name))
    return torch.get_autocast_dtype(name) if available and torch.is_autocast_enabled(name) else None


def autocast_to(dtype: torch.dtype, name: str, x: Any) -> Any:
    """As autocast does: float64 and quantised tensors stay, and so does what is no tensor, for the checks to name."""
    if not isinstance(x, Tensor) or x.dtype is dtype or x.dtype not in _CASTABLE:
        return x
    check_readable(name, x)
    return x.to(dtype=dtype)


def without_autocast(q: Tensor, function: Callable[..., Returned], *arguments: Any) -> Returned:
    """Autocast would demote the fp32 scores of a kernel that is written in PyTorch."""
    if autocast_dtype(q) is None:
        return function(*arguments)
    torch.set_autocast_enabled(name := autocast_name(q), False)
    try:
        return function(*arguments)
    finally:
        torch.set_autocast_enabled(name, True)
