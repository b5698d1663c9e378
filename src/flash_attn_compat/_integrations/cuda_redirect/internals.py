"""The replacements of PyTorch's private names. A name that is gone costs only the step that uses it."""

import sys
from typing import Any

import torch

from ..pytorch import serve_flex_attention
from .callers import REPLACED, Function, attempt, for_all, for_program, nothing, on_import, show, wrap
from .compiled import returning_to_the_host
from .flex import unfused_in_training
from .gpu import GPU, converting
from .placement import HOST, placed


def patch() -> None:
    steps = _move_modules, _place_subclasses, _pass_for_the_originals, _script_the_replacements, _serve_torch_cuda
    for step in steps:
        attempt(step)
    # An optimizer that is to be captured in a graph computes its step size on the device, which any device can do.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim."):
            wrap(module, "_get_capturable_supported_devices", lambda real: lambda *_, **__: [*real(), GPU.real.type])
    on_import("torch.utils._device", _place_by_default)
    if GPU.real.type == "cpu":
        serve_flex_attention()
        on_import("torch.nn.attention.flex_attention", _allow_flex_gradients)
        for wrapper in unfused_in_training, returning_to_the_host:
            wrap(getattr(torch, "_TorchCompileInductorWrapper", None), "__call__", wrapper)


def _move_modules() -> None:
    """`Module.to` parses its device into a new object for `Tensor.to`, which needs to know which side was meant."""
    named = converting(lambda x: f"cuda:{x}" if type(x) is int else "cuda" if x is GPU.real else x, "device", 0)
    wrap(torch._C._nn, "_parse_to", named)


def _place_subclasses() -> None:
    """A tensor subclass passes on the device that it was shown."""
    for_wrappers = converting(GPU.place, "device")(torch.Tensor._make_wrapper_subclass)
    torch.Tensor._make_wrapper_subclass = staticmethod(for_wrappers)  # type: ignore[method-assign]


def _place_by_default(module: Any) -> None:
    """For both `set_default_device` and `with torch.device(...)`."""

    def placing(real: Function) -> Function:
        def init(self: Any, device: Any) -> None:
            real(self, device := placed(device))
            self.device = device if device is GPU.real or device is HOST else self.device

        return init

    wrap(module.DeviceContext, "__init__", placing)
    constructors = module._device_constructors()  # it knows them by identity
    for new, real in REPLACED.items():
        if new in constructors or real in constructors:
            constructors |= {new, real}


def _pass_for_the_originals() -> None:
    lazy = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    lazy._allowed_methods += [getattr(torch.Tensor, name) for name in ("cpu", "cuda", "to", "get_device")]


def _script_the_replacements() -> None:
    if builtins := sys.modules.get("torch.jit._builtins"):  # which goes with TorchScript
        for new, real in REPLACED.items():
            if operator := builtins._find_builtin(real):
                builtins._register_builtin(new, operator)


def _serve_torch_cuda() -> None:
    # `with torch.cuda.device(...)` in compiled code, where nothing depends on the index.
    for name in "_exchange_device", "_maybe_exchange_device":
        for_all(torch.cuda, name, lambda index: GPU.current)
    # Megatron sets its generators' states through these, and `checkpoint` saves the device's only if it is initialised.
    for_program(torch.cuda, "_lazy_call", lambda function, **options: function())
    show(torch.cuda, {"_initialized": True, "_lazy_init": GPU.start})
    # Whatever is not redirected comes here on its way to the real CUDA runtime.
    vars(torch.cuda)["_lazy_init"] = _refuse_the_runtime
    # These only manage the allocator, or wait.
    for name in "_record_memory_history", "_set_allocator_settings":
        for_program(torch.cuda.memory, name, nothing)
    for name in "_cuda_clearCublasWorkspaces", "_cuda_emptyCache", "_host_emptyCache", "_cuda_sleep":
        setattr(torch._C, name, nothing)


def _refuse_the_runtime() -> None:
    raise NotImplementedError(
        f"this call needs the CUDA runtime, and cannot be redirected to {GPU.real}. Turn off the feature that makes "
        "it. If the program calls install(), move that above its imports."
    )


def _allow_flex_gradients(flex: Any) -> None:
    wrap(flex, "_validate_device", lambda real: lambda q, k, v: None if q.is_cpu else real(q, k, v))
