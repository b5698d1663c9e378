"""`torch.FloatTensor`, `torch.cuda.FloatTensor` and their kin, which name both a dtype and a side."""

from typing import Any

import torch
from torch import Tensor

from .callers import Function, has_a_host, program_asks, show, wrap
from .gpu import GPU, HOST
from .marks import at_home, settle
from .placement import is_on_cuda, true_device

_NAMES = [f"{kind}Tensor" for kind in "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()]  # noqa: SIM905
_ON_THE_CPU = {name: getattr(torch, name) for name in _NAMES if hasattr(torch, name)}


class _LegacyType(type(Tensor)):  # type: ignore[misc]
    """Its classes derive from `Tensor` for the sake of TorchScript, which reads them in annotations."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
        device = kwargs.pop("device", None)
        if _holds_tensor(args):
            return args[0].view_as(cls.on_the_cpu(at_home(args[0]), *args[1:], **kwargs))
        result = settle(cls.on_the_cpu(*args, **kwargs), HOST)
        return result.cuda(device) if cls.is_cuda else result

    def __instancecheck__(cls, x: Any) -> bool:
        """PyTorch's own check goes by the dispatch keys, and so would refuse the host's tensors."""
        return isinstance(x, Tensor) and (_type_name(x) if program_asks() else Tensor.type(x)) == _name(cls)


def patch() -> None:
    for module in torch, torch.cuda:
        attributes = {"__module__": module.__name__, "is_cuda": module is torch.cuda, "is_sparse": False}
        show(module, {
            name: _LegacyType(name, (Tensor,), {**attributes, "on_the_cpu": real, "dtype": real.dtype})
            for name, real in _ON_THE_CPU.items()
        }, has_a_host)  # fmt: skip
    Tensor.__init__ = _init  # type: ignore[method-assign, assignment]
    wrap(Tensor, "type", _type)
    wrap(torch, "set_default_tensor_type", _setting_the_default)


def _holds_tensor(args: Any) -> bool:
    return bool(args) and isinstance(args[0], Tensor)


def _init(self: Tensor, *args: Any, **kwargs: Any) -> None:
    """For `torch.Tensor(2, 3)`."""
    if type(self).__new__ is Tensor.__new__ and not torch.compiler.is_compiling() and not _holds_tensor(args):
        settle(self, GPU.place("cuda") if GPU.is_default else HOST if has_a_host() else GPU.real)


def _name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)


def _type_name(x: Tensor) -> str:
    name = Tensor.type(x)
    return name.replace(f".{GPU.real.type}.", ".").replace("torch.", "torch.cuda.") if is_on_cuda(x) else name


def _parsed(kind: Any) -> tuple[str | None, Any]:
    """The device that a type or its name stands for, and the CPU's type of that dtype, if there is one."""
    module, _, name = _name(kind).rpartition(".")
    device = {"torch": "cpu", "torch.cuda": "cuda"}.get(module)
    return device, _ON_THE_CPU.get(name) if device else None


def _type(real: Function) -> Function:
    def type_(self: Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        if dtype is None:
            return _type_name(self) if program_asks() else real(self)
        device, kind = _parsed(dtype)
        place = true_device(self) if device == "cuda" and is_on_cuda(self) else device  # it keeps its index
        return self.to(place, kind.dtype, non_blocking) if kind else real(self, dtype, non_blocking, **kwargs)

    return type_


def _setting_the_default(real: Function) -> Function:
    def set_default_tensor_type(t: Any) -> None:
        device, kind = _parsed(t)
        real(kind or t)
        if GPU.real.type != "cpu":
            torch.set_default_device(device)
        GPU.is_default = device == "cuda"

    return set_default_tensor_type
