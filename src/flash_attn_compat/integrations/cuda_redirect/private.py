"""The parts of the redirection that touch PyTorch's private names."""

import inspect
import sys
from types import CodeType
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._device import DeviceContext, _device_constructors

from ..after_import import after_import
from .callers import Function, for_all, for_program, is_program, nothing, wrap
from .gpu import GPU, converting
from .placement import FACTORIES

# `torch.compiler.disable` imports dynamo at once, and Triton's import may itself be part of dynamo's.
uncompiled = torch._disable_dynamo


def patch() -> None:
    # `Module.to(0)`. It passes the device on to `Tensor.to`, which needs to know that CUDA was meant.
    wrap(torch._C._nn, "_parse_to", converting(lambda x: f"cuda:{x}" if type(x) is int else x, "device", 0))
    # The default device, of both `set_default_device` and `with torch.device(...)`.
    wrap(DeviceContext, "__init__", converting(GPU.place, "device", 1))

    # A tensor subclass passes on the device that it was shown.
    for_wrappers = converting(GPU.place, "device")(torch.Tensor._make_wrapper_subclass)
    torch.Tensor._make_wrapper_subclass = staticmethod(for_wrappers)  # type: ignore[method-assign]
    # `with torch.cuda.device(...)` in compiled code, where nothing depends on the index.
    for name in "_exchange_device", "_maybe_exchange_device":
        for_all(torch.cuda, name, lambda index: GPU.current)
    # Megatron sets its generators' states through these.
    for_program(torch.cuda, "_lazy_init", nothing)
    for_program(torch.cuda, "_lazy_call", lambda function, **options: function())

    # These tables know functions by identity, and must know both the replacements and the originals.
    UninitializedTensorMixin._allowed_methods += [
        getattr(torch.Tensor, name) for name in ("cpu", "cuda", "to", "get_device")
    ]
    constructors = _device_constructors()
    for owner, names in FACTORIES.items():
        for new in (getattr(owner, name) for name in names.split()):
            real = inspect.unwrap(new)
            if new in constructors or real in constructors:
                constructors |= {new, real}
            if operator := _find_builtin(real):
                _register_builtin(new, operator)
    after_import("torch._dynamo", _patch_dynamo)
    # FSDP refuses to broadcast a module that is on the CPU, which gloo can do.
    check = "_check_module_states_for_sync_module_states"
    after_import("torch.distributed.fsdp._init_utils", lambda module: for_all(module, check, nothing))


def finished_work(result: list[torch.Tensor]) -> Any:
    """What a collective returns with `async_op=True`, for one that has been done already."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def _patch_dynamo(dynamo: Any) -> None:
    """Compiled code reads attributes from dynamo's record of a tensor. The program's source gets the same answers."""

    def answering(answer: Function) -> Function:
        def wrapper(real: Function) -> Function:
            def read(tensor: Any, tracer: Any) -> Any:
                if tensor.device is None or not is_program(tracer.f_globals):
                    return real(tensor, tracer)
                return dynamo.variables.ConstantVariable.create(answer(GPU.shown(tensor.device)))

            return read

        return wrapper

    wrap(dynamo.variables.TensorVariable, "method_attr_device", answering(lambda device: device))
    wrap(dynamo.variables.TensorVariable, "method_attr_is_cuda", answering(lambda device: device.type == "cuda"))

    # After a graph break, dynamo would compile our replacements as frames of their own, and hide their callers.
    def skip(code: CodeType) -> None:
        dynamo.eval_frame.skip_code(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                skip(constant)

    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            owners = [module, *(value for value in vars(module).values() if isinstance(value, type))]
            for function in (value for owner in owners for value in vars(owner).values()):
                if inspect.isfunction(function) and function.__module__ == name:
                    skip(function.__code__)
