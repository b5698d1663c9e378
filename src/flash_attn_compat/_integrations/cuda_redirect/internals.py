"""The replacements of PyTorch's private names. A name that is gone costs only the step that uses it."""

import sys
from functools import wraps
from typing import Any

import torch

from ..pytorch import serve_flex_attention
from .callers import REPLACED, Function, attempt, for_all, for_program, nothing, on_import, show, wrap
from .flex import unfused_in_training
from .gpu import GPU, Device, converting, names_cuda
from .marks import place_of, settle
from .placement import gradient_for, placed, true_device


def patch() -> None:
    steps = _move_modules, _place_subclasses, _pass_for_the_originals, _serve_torch_cuda
    for step in *steps, _place_gradients, _pin_batches:
        attempt(step)
    # An optimizer that is to be captured in a graph computes its step size on the device, which any device can do.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim."):
            wrap(module, "_get_capturable_supported_devices", lambda real: lambda *_, **__: [*real(), GPU.real.type])
    on_import("torch.utils._device", _place_by_default)
    if GPU.real.type == "cpu":
        serve_flex_attention()
        on_import("torch.nn.attention.flex_attention", _allow_flex_gradients)
        wrap(getattr(torch, "_TorchCompileInductorWrapper", None), "__call__", unfused_in_training)


def _move_modules() -> None:
    """`Module.to` parses its device into a new object for `Tensor.to`, which needs to know which place was meant."""

    def naming(real: Function) -> Function:
        def parse_to(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
            device, *others = converting(placed, "device", 0)(real)(*args, **kwargs)
            place = true_device(given) if isinstance(given, torch.Tensor) else placed(given)
            return place if GPU.holds(place) else device, *others

        return parse_to

    wrap(torch._C._nn, "_parse_to", naming)


def _place_subclasses() -> None:
    """A tensor subclass passes on the device that it was shown."""
    for_wrappers = converting(GPU.place, "device")(torch.Tensor._make_wrapper_subclass)
    torch.Tensor._make_wrapper_subclass = staticmethod(for_wrappers)  # type: ignore[method-assign]


def _place_gradients() -> None:
    """For hooks, and for `torch.autograd.grad`, which gets its results from the engine."""

    def placing(real: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            gradients = real(*args, **kwargs)
            return gradients and tuple(map(gradient_for, args[4], gradients))

        return run

    def hooking(real: Function) -> Function:
        def register_hook(self: torch.Tensor, hook: Function) -> Any:
            place = place_of(self)
            return real(self, hook if place is GPU.real else wraps(hook)(lambda x: hook(settle(x, place))))

        return register_hook

    wrap(torch.Tensor, "register_hook", hooking)
    wrap(torch.autograd, "_engine_run_backward", placing)


def _pin_batches() -> None:
    """Pinning copies a batch, which may be a view of the dataset. Without a GPU, a DataLoader leaves that out."""

    def noting(real: Function) -> Function:
        def init(self: Any, loader: Any) -> None:
            real(self, loader)
            self.is_to_pin = GPU.is_split and loader.pin_memory

        return init

    iterator, pin = torch.utils.data.dataloader._BaseDataLoaderIter, torch.utils.data._utils.pin_memory.pin_memory
    iterator.is_to_pin = False  # type: ignore[attr-defined]
    wrap(iterator, "__init__", noting)
    wrap(iterator, "__next__", lambda real: lambda self: pin(real(self)) if self.is_to_pin else real(self))


def _place_by_default(module: Any) -> None:
    """For both `set_default_device` and `with torch.device(...)`."""

    def placing(real: Function) -> Function:
        def init(self: Any, device: Any) -> None:
            is_current = GPU.is_split and names_cuda(device)  # the current index is read for each tensor
            self.asked_for = Device(device) if is_current and type(device) is not int else placed(device)
            real(self, GPU.real if is_current else self.asked_for)

        return init

    wrap(module.DeviceContext, "__init__", placing)
    constructors = module._device_constructors()  # it knows them by identity
    for new, real in REPLACED.items():
        if any(known is new or known is real for known in constructors):  # pybind's methods have no hash
            constructors |= {new, real}


def _pass_for_the_originals() -> None:
    lazy = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    lazy._allowed_methods += [getattr(torch.Tensor, name) for name in ("cpu", "cuda", "to", "get_device")]


def _serve_torch_cuda() -> None:
    for name in "_exchange_device", "_maybe_exchange_device":  # `with torch.cuda.device(...)` in compiled code
        for_all(torch.cuda, name, GPU.enter)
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
