"""Putting tensors on the real device, and saying that they are on CUDA."""

import sys
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .callers import Function, for_all, for_program, has_a_host, nothing, on_import, program_asks, show, stand_in, wrap
from .gpu import GPU, HOST, Device, names_cuda
from .marks import arrived, at_home, place_of, settle
from .private import ByStorage, aten_operators, default_device, map_tensors, move_offsets, tensors_in, wrapped_in

# Each takes `device` by keyword, and most take `pin_memory`.
_FROM_NOTHING = """
    arange bartlett_window blackman_window empty empty_permuted empty_strided eye from_file full hamming_window
    hann_window kaiser_window linspace logspace ones range scalar_tensor tril_indices triu_indices zeros
    empty_quantized _empty_affine_quantized _empty_per_channel_affine_quantized
"""
_SPARSE = " ".join(f"sparse_{layout}_tensor" for layout in ("bsc", "bsr", "compressed", "coo", "csc", "csr"))
_RANDOM = "normal rand randint randn randperm"
_LIKE = "empty_like full_like ones_like rand_like randint_like randn_like zeros_like"
_FROM_DATA = "as_tensor asarray tensor"
FACTORIES: dict[Any, str] = {
    torch: f"{_FROM_NOTHING} {_RANDOM} {_LIKE} {_FROM_DATA} {_SPARSE}",
    torch.fft: "fftfreq rfftfreq",
    torch.nested: "as_nested_tensor nested_tensor",
    Tensor: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
}

_TensorBase: Any = Tensor.__base__
_real_device = _TensorBase.device.__get__
_pinned = ByStorage()


def patch() -> None:
    for owner, names in FACTORIES.items():
        for name in names.split():
            wrap(owner, name, _factory)
    for name in "from_numpy", "frombuffer":
        wrap(torch, name, _on_the_host)
    on_import("torchvision.io.image", lambda module: wrap(module, "read_file", _on_the_host))
    wrap(Tensor, "to", _to)
    for operator in torch.ops.aten.to, *aten_operators("to.device to.dtype_layout to.other"):
        operator._op = partial(_operator_to, operator._op)
    for_all(Tensor, "cuda", _cuda)
    for_all(Tensor, "cpu", _cpu)
    wrap(Tensor, "type_as", lambda real: lambda self, other: real(_beside(self, other), other))
    for_all(Tensor, "pin_memory", lambda self, device=None: self if _is_pinned(self) else _pin(self.clone()))
    for_all(Tensor, "record_stream", nothing)
    for_program(Tensor, "is_pinned", _is_pinned)
    for_program(Tensor, "get_device", lambda self: GPU.shown(true_device(self)).index if is_on_cuda(self) else -1)
    _replace_attribute("device", _device)
    _replace_attribute("is_cuda", lambda x: _program_reads() and is_on_cuda(x))
    _replace_attribute("is_cpu", _is_cpu)
    _replace_attribute("grad", _grad)

    real_default = torch.get_default_device
    for_program(torch, "get_default_device", lambda: GPU.shown(default_place() if GPU.is_split else real_default()))
    show(torch, {"device": stand_in(torch.device, _new_device)})
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")


def _replace_attribute(name: str, read: Function) -> None:
    real = getattr(_TensorBase, name)
    kind = type("attribute", (property,), {"__name__": name, "__objclass__": _TensorBase})  # dynamo asks for these
    setattr(Tensor, name, kind(read, real.__set__, real.__delete__))


def placed(device: Any) -> Any:
    """`GPU.place`, which gives `HOST` for the CPU too, unless the caller's caller has no notion of a host."""
    if names_cuda(device):
        return GPU.place(device)
    if GPU.is_split and isinstance(device, str | Device) and str(device).partition(":")[0] == "cpu":
        return device if GPU.holds(device) else HOST if has_a_host() else GPU.real
    return device


def is_on_cuda(x: Tensor) -> bool:
    return (device := true_device(x)) is not HOST and device.type == GPU.real.type


def true_device(x: Tensor) -> Device:
    device = _real_device(x)
    return place_of(x) if GPU.is_split and device == HOST else device


def _program_reads() -> bool:
    """A `__torch_function__` reads a property for whoever asked first."""
    return program_asks(2) and sys._getframe(2).f_code.co_name != "__torch_function__"


def _device(x: Tensor) -> Device:
    return GPU.shown(true_device(x)) if _program_reads() else true_device(x)


def _is_cpu(x: Tensor, real: Function = _TensorBase.is_cpu.__get__) -> bool:
    return real(x) and not (_program_reads() and is_on_cuda(x))


def _grad(x: Tensor, real: Function = _TensorBase.grad.__get__) -> Tensor | None:
    return gradient_for(x, real(x))


def gradient_for(x: Any, gradient: Any) -> Any:
    """Some derivatives are built on zeros that have no mark."""
    return settle(gradient, place) if isinstance(x, Tensor) and (place := place_of(x)) is not GPU.real else gradient


def _new_device(*args: Any, **kwargs: Any) -> Device:
    """A bare index means a CUDA device, which a build of PyTorch without CUDA refuses."""
    return Device("cuda", *args) if args and type(args[0]) is int else Device(*args, **kwargs)


def default_place() -> Any:
    if device := default_device():
        return GPU.place(device)
    return GPU.real if not has_a_host() else GPU.place("cuda") if GPU.is_default else HOST


def _is_pinned(x: Tensor, device: Any = None) -> bool:
    return not is_on_cuda(x) and x.layout == torch.strided and bool(_pinned.get(x.untyped_storage()))


def _pin(x: Tensor) -> Tensor:
    if x.layout == torch.strided:
        _pinned.set(settle(x, HOST).untyped_storage(), True)
    return x


def _on_the_host(real: Function) -> Function:
    def create(*args: Any, **kwargs: Any) -> Tensor:
        result = real(*args, **kwargs)
        return result if torch.compiler.is_compiling() else settle(result, HOST if has_a_host() else GPU.real)

    return create


def _factory(real: Function) -> Function:
    name = real.__name__
    is_like, is_random, is_from_data = (name in names.split() for names in (_LIKE, _RANDOM, _FROM_DATA))
    is_sparse, is_nested = name.startswith("sparse"), name.endswith("nested_tensor")
    may_share = name in ("as_tensor", "asarray", "as_nested_tensor")
    follows = is_like or is_from_data or is_sparse or name.startswith(("new", "normal"))  # a tensor that it is given

    def create(*args: Any, **kwargs: Any) -> Any:
        pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
        if torch.compiler.is_compiling() or not GPU.is_split:
            return real(*args, **kwargs if device is None else {**kwargs, "device": GPU.place(device)})
        given = tensors_in(args[:1]) if is_nested else (*args[:3], *kwargs.values()) if follows else ()
        source = next((x for x in given[:: -1 if is_sparse else 1] if isinstance(x, Tensor)), None)  # or its values
        if device is not None:
            device = kwargs["device"] = placed(device)
        elif kwargs.get("out") is not None:
            return real(*args, **kwargs)
        elif source is not None and not ((is_from_data or is_sparse) and default_device()):
            device = true_device(source)
        else:
            device = default_place()

        if is_sparse:
            args, kwargs = map_tensors(lambda x: x.to(device), (args, kwargs))
        elif is_random and device is not GPU.real and GPU.holds(device) and kwargs.get("generator") is None:
            kwargs["generator"] = GPU.generator(GPU.index(device))
        elif is_like and name.startswith("rand") and args and true_device(args[0]) is not device:
            args = torch.empty_like(args[0], device=device), *args[1:]  # its place chooses the generator
        elif name in ("new", "new_tensor"):  # these would take the mark for a device
            if name == "new" and args[1:] and isinstance(args[1], Tensor):
                return args[1].view_as(args[1])
            args = at_home(args[0]), *args[1:]
        if GPU.capture is not None and device is HOST and source is None:
            with torch._C._DisableTorchDispatch():  # a graph holds none of the host's work
                result = real(*args, **kwargs)
        else:
            result = real(*args, **kwargs)
        if may_share and source is not None:
            return result.to(device)
        if may_share and device is not HOST and type(result) is Tensor and result.is_cpu and not is_nested:
            result.data = result.detach().clone()  # NumPy's memory is the host's
        return _pin(result) if pinned else settle(result, device) if GPU.holds(device) else result

    return create


def _to(real: Function) -> Function:
    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        place = GPU.place if torch.compiler.is_compiling() else placed
        if args:
            device = place(args[0])
            args = device, *args[1:]
        elif (device := kwargs.get("device")) is not None:
            device = kwargs["device"] = place(device)
        else:
            device = kwargs.get("tensor")
        if isinstance(device, torch.dtype | None) or torch.compiler.is_compiling() or not GPU.is_split:
            return real(self, *args, **kwargs)

        device = true_device(device) if isinstance(device, Tensor) else device
        if device is place_of(self) or not GPU.holds(device):
            return real(self, *args, **kwargs)
        if torch.overrides.has_torch_function_unary(self) and not wrapped_in(self):  # which calls this again
            return real(self, *args, **kwargs)
        if device is HOST and not (kwargs.get("non_blocking") or any(x is True for x in args[1:3])):
            GPU.wait("copying a tensor to the host")
        source = at_home(self)  # a device makes the copy in both directions, so that a graph captures it
        result = real(source, *args, **kwargs)
        result = arrived(result.clone() if result is source else result, device)
        if result.layout is torch.jagged:
            move_offsets(result, device)
        return result

    return to


def _operator_to(real: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.ops.aten.to`, which is left with the change of dtype."""
    target = next((given for given in (*args, *kwargs.values()) if isinstance(given, Tensor | Device | str)), None)
    if target is None or torch.compiler.is_compiling() or not program_asks(2):
        return real(x, *args, **kwargs)
    x = x.to(true_device(target) if isinstance(target, Tensor) else target)
    device = target if isinstance(target, Tensor) else _real_device(x)
    args = tuple(device if given is target else given for given in args)
    return real(x, *args, **{name: device if given is target else given for name, given in kwargs.items()})


def _cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **memory_format: Any) -> Tensor:
    return self.to("cuda" if device is None else device, non_blocking=non_blocking, **memory_format)


def _cpu(self: Tensor, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    return self.to("cpu", memory_format=memory_format)


def _beside(x: Tensor, other: Tensor) -> Tensor:
    return x if torch.compiler.is_compiling() or place_of(x) is place_of(other) else x.to(other)
