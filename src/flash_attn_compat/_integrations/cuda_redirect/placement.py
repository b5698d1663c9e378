"""Putting tensors on the real device, and saying that they are on CUDA."""

import sys
import warnings
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import host
from .callers import Function, for_all, for_program, has_a_host, nothing, on_import, program_asks, show, stand_in, wrap
from .gpu import GPU, Device, names_cuda
from .host import can_cross, on_host, seen_from, settle
from .private import default_device

# Each takes `device` by keyword, and most take `pin_memory`.
_FROM_NOTHING = """
    arange bartlett_window blackman_window empty empty_permuted empty_strided eye from_file full hamming_window
    hann_window kaiser_window linspace logspace ones range scalar_tensor tril_indices triu_indices zeros
    sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor
"""
_RANDOM = "normal rand randint randn randperm"
_LIKE = "empty_like full_like ones_like rand_like randint_like randn_like zeros_like"
_FROM_DATA = "as_tensor asarray tensor"
FACTORIES: dict[Any, str] = {
    torch: f"{_FROM_NOTHING} {_RANDOM} {_LIKE} {_FROM_DATA}",
    torch.fft: "fftfreq rfftfreq",
    torch.nested: "as_nested_tensor nested_tensor",
    Tensor: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
}

# Code that is told the truth reads the CPU as every tensor's device. It gets either this object or `GPU.real`, so that
# what it makes with `device=x.device` lands on the side of `x`.
HOST = Device("cpu")
_TensorBase: Any = Tensor.__base__
_real_device = _TensorBase.device.__get__
_pinned: WeakSet[torch.UntypedStorage] = WeakSet()
_arrived = WeakIdKeyDictionary()  # the tensors without a side that a move to the device has made


def patch() -> None:
    for owner, names in FACTORIES.items():
        for name in names.split():
            wrap(owner, name, _factory)
    for name in "from_numpy", "frombuffer":
        wrap(torch, name, _on_the_host)
    on_import("torchvision.io.image", lambda module: wrap(module, "read_file", _on_the_host))
    wrap(Tensor, "to", _to)
    for_all(Tensor, "cuda", _cuda)
    for_all(Tensor, "cpu", _cpu)
    wrap(Tensor, "type_as", lambda real: lambda self, other: real(_beside(self, other), other))
    for_all(Tensor, "pin_memory", lambda self, device=None: self if _is_pinned(self) else _pin(self.clone()))
    for_all(Tensor, "record_stream", nothing)
    for_program(Tensor, "is_pinned", _is_pinned)
    for_program(Tensor, "get_device", lambda self: _shown(self).index if is_on_cuda(self) else -1)
    _replace_attribute("device", _device)
    _replace_attribute("is_cuda", lambda x: _program_reads() and is_on_cuda(x))
    _replace_attribute("is_cpu", _is_cpu)
    _replace_attribute("grad", _grad)

    real_default = torch.get_default_device
    for_program(torch, "get_default_device", lambda: HOST if _default() is HOST else GPU.shown(real_default()))
    show(torch, {"device": stand_in(torch.device, _new_device)})
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")


def _replace_attribute(name: str, read: Function) -> None:
    real = getattr(_TensorBase, name)
    kind = type("attribute", (property,), {"__name__": name, "__objclass__": _TensorBase})  # dynamo asks for these
    setattr(Tensor, name, kind(read, real.__set__, real.__delete__))


def placed(device: Any) -> Any:
    """`GPU.place`, which gives `HOST` for the CPU too, unless the caller's caller has no notion of a host."""
    if device is GPU.real or device is HOST:
        return device
    if names_cuda(device):
        return GPU.place(device)
    if GPU.is_split and isinstance(device, str | Device) and str(device).partition(":")[0] == "cpu":
        return HOST if has_a_host() else GPU.real
    return device


def is_on_cuda(x: Tensor) -> bool:
    return _real_device(x).type == GPU.real.type and not on_host(x)


def _shown(x: Tensor) -> Device:
    return HOST if on_host(x) else GPU.shown(_real_device(x))


def _true_device(x: Tensor) -> Device:
    device = _real_device(x)
    return device if device != HOST or not GPU.is_split else HOST if on_host(x) else GPU.real


def _program_reads() -> bool:
    """A `__torch_function__` reads a property for whoever asked first."""
    return program_asks(2) and sys._getframe(2).f_code.co_name != "__torch_function__"


def _device(x: Tensor) -> Device:
    return _shown(x) if _program_reads() else _true_device(x)


def _is_cpu(x: Tensor, real: Function = _TensorBase.is_cpu.__get__) -> bool:
    return real(x) and not (_program_reads() and is_on_cuda(x))


def _grad(x: Tensor, real: Function = _TensorBase.grad.__get__) -> Tensor | None:
    """Some derivatives are built on zeros that have lost the host's keys."""
    return settle(real(x), True) if on_host(x) else real(x)


def _new_device(*args: Any, **kwargs: Any) -> Device:
    """A bare index means a CUDA device, which a build of PyTorch without CUDA refuses."""
    return Device("cuda", *args) if args and type(args[0]) is int else Device(*args, **kwargs)


def _default() -> Any:
    return default_device() or (HOST if has_a_host() and not GPU.is_default else GPU.real)


def _is_pinned(x: Tensor, device: Any = None) -> bool:
    return not is_on_cuda(x) and x.layout == torch.strided and x.untyped_storage() in _pinned


def _pin(x: Tensor) -> Tensor:
    if x.layout == torch.strided:
        _pinned.add(settle(x, True).untyped_storage())
    return x


def _on_the_host(real: Function) -> Function:
    def create(*args: Any, **kwargs: Any) -> Tensor:
        result = real(*args, **kwargs)
        return result if torch.compiler.is_compiling() else settle(result, has_a_host())

    return create


def _factory(real: Function) -> Function:
    name = real.__name__
    is_like, is_random, is_from_data = (name in names.split() for names in (_LIKE, _RANDOM, _FROM_DATA))
    follows = is_like or is_from_data or name.startswith(("new", "normal"))  # the side of a tensor that it is given
    may_share = name in ("as_tensor", "asarray")

    def create(*args: Any, **kwargs: Any) -> Any:
        pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
        if torch.compiler.is_compiling() or not GPU.is_split:
            return real(*args, **kwargs if device is None else {**kwargs, "device": GPU.place(device)})
        source = next((x for x in (*args[:2], *kwargs.values()) if isinstance(x, Tensor)), None) if follows else None
        if device is not None:
            device = kwargs["device"] = placed(device)
        elif kwargs.get("out") is not None:
            return real(*args, **kwargs)
        elif source is None or (is_from_data and default_device()):
            device = _default()
        else:
            device = _true_device(source)

        to_host = device is HOST
        if is_random and to_host and kwargs.get("generator") is None:
            kwargs["generator"] = host.generator
        elif is_like and args:  # its side chooses the generator
            args = seen_from(to_host, args[0]), *args[1:]
        elif name in ("new", "new_tensor"):  # these would take the host's keys for a device
            args = seen_from(False, args[0]), *args[1:]
        result = real(*args, **kwargs)
        if may_share and source is None and not to_host and can_cross(result):
            result.data = result.detach().clone()  # NumPy's memory is the host's
        elif may_share and source is not None:
            return result.to(device)
        return _pin(result) if pinned else settle(result, to_host)

    return create


def _to(real: Function) -> Function:
    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        place = GPU.place if torch.compiler.is_compiling() else placed
        if args:
            device = place(args[0])
            args = device, *args[1:]
        elif (device := kwargs.get("device")) is not None:
            device = kwargs["device"] = place(device)
        if isinstance(device, torch.dtype | None) or torch.compiler.is_compiling() or not GPU.is_split:
            return real(self, *args, **kwargs)

        device = _true_device(device) if isinstance(device, Tensor) else device
        may_be_the_hosts = _has_no_side(self) and self not in _arrived
        crosses = device is (GPU.real if on_host(self) else HOST) or (may_be_the_hosts and device is GPU.real)
        if not crosses or torch.overrides.has_torch_function_unary(self):  # which calls this again
            return real(self, *args, **kwargs)
        if device is HOST and not (kwargs.get("non_blocking") or True in args[1:3]):
            GPU.wait("copying a tensor to the host")
        # The device makes the copy in both directions, so that a graph captures it.
        source = seen_from(False, self)
        result = real(source, *args, **kwargs)
        result = result.clone() if result is source else result
        if device is GPU.real and _has_no_side(result):
            _arrived[result] = True
        return seen_from(device is HOST, result)

    return to


def _has_no_side(x: Tensor) -> bool:
    return x.layout is not torch.strided or x.is_quantized or x.is_nested


def _cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **memory_format: Any) -> Tensor:
    return self.to("cuda" if device is None else device, non_blocking=non_blocking, **memory_format)


def _cpu(self: Tensor, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    return self.to("cpu", memory_format=memory_format)


def _beside(x: Tensor, other: Tensor) -> Tensor:
    return x if torch.compiler.is_compiling() or on_host(x) == on_host(other) else x.to(other)
