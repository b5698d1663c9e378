"""The parts of the redirection that touch PyTorch's private names."""

import inspect
import sys
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from ..after_import import after_import
from .callers import Function, for_all, for_program, is_program, nothing, wrap
from .flex import unfused_in_training
from .gpu import GPU, converting
from .placement import FACTORIES

# `torch.compiler.disable` imports dynamo at once, and Triton's import may itself be part of dynamo's.
uncompiled = torch._disable_dynamo


class DispatchMode(TorchDispatchMode):
    def is_active(self) -> bool:
        """False while it handles an operator, and in other threads."""
        return self in _get_current_dispatch_mode_stack()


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

    # These only manage the allocator.
    for name in "_record_memory_history", "_set_allocator_settings":
        for_program(torch.cuda.memory, name, nothing)
    for name in "_cuda_clearCublasWorkspaces", "_cuda_emptyCache", "_host_emptyCache":
        vars(torch._C).setdefault(name, nothing)
    # An optimizer that is to be captured in a graph computes its step size on the device, which any device can do.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim."):
            wrap(module, "_get_capturable_supported_devices", _with_the_real_device)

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
    if GPU.real.type == "cpu":
        # These refuse what batch_norm.py and flex.py provide.
        for_all(torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", nothing)
        after_import("torch.nn.attention.flex_attention", _allow_flex_gradients)
        wrap(torch._TorchCompileInductorWrapper, "__call__", unfused_in_training)


def _allow_flex_gradients(flex: Any) -> None:
    wrap(flex, "_validate_device", lambda real: lambda q, k, v: None if q.is_cpu else real(q, k, v))


def _with_the_real_device(real: Function) -> Function:
    return lambda *args, **kwargs: [*real(*args, **kwargs), GPU.real.type]


def aten_operators(names: str) -> list[Any]:
    """Those of the names, such as "sum softmax.int", that this release has."""
    parts = (name.partition(".") for name in names.split())
    found = (getattr(getattr(torch.ops.aten, name, None), overload or "default", None) for name, _, overload in parts)
    return [operator for operator in found if operator is not None]


def has_kernel(operator: Any, dispatch_key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), dispatch_key)


def before_backend(library: torch.library.Library, operator: Any, kernel: Function) -> None:
    """Run `kernel(backend, *arguments)` in the place of each device's own kernel, which `backend` calls."""

    def select(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect)), *args, **kwargs)

    library.impl(operator, select, "BackendSelect", with_keyset=True)


def fall_back(library: torch.library.Library, operator: Any, kernel: Function) -> None:
    """Run `kernel` wherever the operator, or the one of that name, would find none for the real device."""
    name = operator if isinstance(operator, str) else operator.name()
    packet, _, overload = name.rpartition("::")[2].partition(".")
    key = torch._C._dispatch_key_for_device(GPU.real.type)

    def select(keys: Any, *args: Any, **kwargs: Any) -> Any:
        found = getattr(getattr(getattr(torch.ops, library.ns), packet), overload or "default")
        keys = keys.remove(torch._C.DispatchKey.BackendSelect)
        served = torch._C._dispatch_has_computed_kernel_for_dispatch_key(found.name(), key)
        if served or keys.highestPriorityTypeId().name != key:
            return found.redispatch(keys, *args, **kwargs)
        return kernel(*args, **kwargs)

    with suppress(RuntimeError):  # the operator selects its backend by itself
        library.impl(operator, select, "BackendSelect", with_keyset=True)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def map_tensors(function: Function, tree: Any) -> Any:
    return tree_map_only(torch.Tensor, function, tree)


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors among the arguments that the operator writes to."""
    return tensors_in([
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ])  # fmt: skip


def returns_new_tensors(operator: Any) -> bool:
    return any(returned.alias_info is None for returned in operator._schema.returns)


def returns_nothing(operator: Any) -> bool:
    return not operator._schema.returns


def finished_work(result: list[torch.Tensor]) -> Any:
    """What a collective returns with `async_op=True`, for one that has been done already."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def is_coalescing(group: Any) -> bool:
    """Whether the group's collectives are being queued until a `_coalescing_manager` block ends."""
    return (group or torch.distributed.group.WORLD) in torch.distributed.distributed_c10d._world.pg_coalesce_state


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
