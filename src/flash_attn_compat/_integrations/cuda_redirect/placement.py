"""Putting tensors on the real device, and saying that they are on CUDA."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from .callers import Function, for_all, for_program, nothing, program_asks, program_reads, show, stand_in, wrap
from .gpu import GPU, Device, converting, names_cuda

# Each takes `device` by keyword, and most take `pin_memory`.
FACTORIES: dict[Any, str] = {
    torch: """
        arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye
        from_file full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand
        rand_like randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor sparse_bsr_tensor
        sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor tril_indices triu_indices
        zeros zeros_like
    """,
    torch.fft: "fftfreq rfftfreq",
    torch.nested: "as_nested_tensor nested_tensor",
    Tensor: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
}
_LEGACY_TYPES = [f"{kind}Tensor" for kind in "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()]  # noqa: SIM905

_TensorBase: Any = Tensor.__base__
_real_device = _TensorBase.device.__get__

# Where the CPU stands for CUDA, a tensor counts as on CUDA unless the program itself asked for it on the host.
# Between the two a move copies, as it would on CUDA, so that a snapshot or a staging buffer does not alias its source.
_on_host: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def patch() -> None:
    for owner, names in FACTORIES.items():
        for name in names.split():
            wrap(owner, name, _factory)
    wrap(Tensor, "to", _to)
    for_all(Tensor, "cuda", _cuda)
    wrap(Tensor, "type", _type)
    wrap(Tensor, "type_as", lambda real: lambda self, other: self.to(other) if _is_on_host(self) else real(self, other))
    wrap(torch.UntypedStorage, "to", converting(GPU.place, "device"))
    for_all(Tensor, "pin_memory", lambda self, device=None: _to_host(self, self))
    for_all(Tensor, "record_stream", nothing)
    wrap(Tensor, "cpu", _cpu)
    for_program(Tensor, "is_pinned", lambda self, device=None: _is_on_host(self))
    for_program(Tensor, "get_device", lambda self: shown.index if (shown := _shown(self)).type == "cuda" else -1)
    Tensor.device = property(_device)  # type: ignore[assignment]
    Tensor.is_cuda = property(_is_cuda)  # type: ignore[assignment]

    default_device = torch.get_default_device
    for_program(torch, "get_default_device", lambda: GPU.shown(default_device()))
    generator = converting(GPU.place, "device", 0)(torch.Generator)
    show(torch, {"device": stand_in(torch.device, _new_device), "Generator": stand_in(torch.Generator, generator)})
    home = torch if GPU.real.type == "cpu" else GPU.module
    show(torch.cuda, {name: getattr(home, name) for name in _LEGACY_TYPES if hasattr(home, name)})
    wrap(torch, "set_default_tensor_type", converting(_type_name, "t", 0))

    # Serves both `map_location="cuda"` and a checkpoint that was saved on CUDA. PyTorch's own handler has priority 20.
    torch.serialization.register_package(19, lambda storage: None, _restore)
    wrap(torch.jit, "load", converting(GPU.place, "map_location", 1))
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")


def _shown(x: Tensor) -> torch.device:
    return _real_device(x) if _is_on_host(x) else GPU.shown(_real_device(x))


def _device(x: Tensor) -> torch.device:
    return _shown(x) if program_reads() else _real_device(x)


def _is_cuda(x: Tensor) -> bool:
    return program_reads() and _shown(x).type == "cuda"


def _new_device(*args: Any, **kwargs: Any) -> torch.device:
    """A bare index means a CUDA device, which a build of PyTorch without CUDA refuses."""
    return torch.device("cuda", *args) if args and type(args[0]) is int else torch.device(*args, **kwargs)


def _is_on_host(x: Tensor) -> bool:
    return bool(_on_host) and (id(x) in _on_host or id(x._base) in _on_host)


def _to_host(source: Tensor | None, result: Tensor) -> Tensor:
    if GPU.real.type == "cpu" and type(result) in (Tensor, torch.nn.Parameter) and not _is_on_host(result):
        result = result.clone() if result is source else result
        _on_host[id(result)] = result
    return result


def _names_host(device: Any) -> bool:
    return isinstance(device, (str, Device)) and str(device) == "cpu"


def _factory(real: Function) -> Function:
    def create(*args: Any, **kwargs: Any) -> Any:
        pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
        if device is not None:
            kwargs["device"] = GPU.place(device)
        result = real(*args, **kwargs)
        if not torch.compiler.is_compiling() and (pinned or _names_host(device)) and program_asks():
            return _to_host(args[0] if args else None, result)
        return result

    return create


def _to(real: Function) -> Function:
    move = converting(GPU.place, "device", 1)(real)

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = move(self, *args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if result is self and _is_on_host(self):
            return self.clone() if names_cuda(_shown(device) if isinstance(device, Tensor) else device) else self
        return _to_host(self, result) if _names_host(device) and program_asks() else result

    return to


def _cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **memory_format: Any) -> Tensor:
    return self.to("cuda" if device is None else device, non_blocking=non_blocking, **memory_format)


def _cpu(real: Function) -> Function:
    def cpu(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = real(self, *args, **kwargs)
        return _to_host(self, result) if program_asks() else result

    return cpu


def _type_name(kind: Any) -> Any:
    prefix = "torch." if GPU.real.type == "cpu" else f"torch.{GPU.real.type}."
    return kind.replace("torch.cuda.", prefix) if isinstance(kind, str) else kind


def _type(real: Function) -> Function:
    cast = converting(_type_name, "dtype", 1)(real)

    def type_(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = cast(self, *args, **kwargs)
        if isinstance(result, str) and program_asks() and _shown(self).type == "cuda":
            return result.replace(_type_name("torch.cuda."), "torch.cuda.")
        return result

    return type_


def _restore(storage: Any, location: str) -> Any:
    if not names_cuda(location):
        return None
    return storage if GPU.real.type == "cpu" else storage.to(device=GPU.place(location))
