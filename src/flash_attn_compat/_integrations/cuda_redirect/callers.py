"""Who is told that there is CUDA, and the ways to replace a name."""

import functools
import sys
from collections.abc import Callable
from dis import opname
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

# These choose compiled kernels by the device, so they are told the truth. All other code counts as the program.
_TOLD_THE_TRUTH = (
    "torch.", "flash_attn_compat.", "bitsandbytes.", "functorch.", "intel_extension_for_pytorch.", "kernels.",
    "safetensors.", "tilelang.", "torch_npu.", "torchao.", "torchaudio.", "torchvision.", "triton.", "xformers.",
    "deepspeed.ops.op_builder.", "transformers.generation.continuous_batching.", "transformers.integrations.moe.",
)  # fmt: skip
_PROGRAMS_TOO = ("torch.distributed.run", "triton.testing")  # one counts the GPUs, the other times with CUDA events
_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


def always(value: Any) -> Function:
    return lambda *args, **kwargs: value


def is_program(module_globals: dict[str, Any]) -> bool:
    name = module_globals.get("__name__")
    return name in _PROGRAMS_TOO or not f"{name}.".startswith(_TOLD_THE_TRUTH)


def program_asks(depth: int = 1) -> bool:
    """Whether the function that calls this one was called by the program."""
    frame = sys._getframe(depth).f_back
    while frame and "__name__" not in frame.f_globals:  # code under `eval` or `exec` belongs to whoever runs it
        frame = frame.f_back
    return frame is None or is_program(frame.f_globals)


def program_reads() -> bool:
    """The same for a property, which may also be read for someone else while the program is making a call.

    torch.compile's guards do that, and so does a `__torch_function__` that passes on what it is given.
    """
    if not program_asks(depth=2):
        return False
    frame = sys._getframe(2)
    return opname[frame.f_code.co_code[frame.f_lasti]] in _READS or "getattr" in frame.f_code.co_names


def wrap(owner: Any, name: str, wrapper: Callable[[Function], Function]) -> None:
    """Replace a function by `wrapper(function)`, if this release has it."""
    if real := getattr(owner, name, None):
        new = functools.wraps(real)(wrapper(real))
        if isinstance(owner, ModuleType):  # pickle finds a function by these
            new.__module__, new.__qualname__ = owner.__name__, name
        setattr(owner, name, new)


def for_all(owner: Any, name: str, pretended: Function) -> None:
    """Replace a function that is of no use to anyone without CUDA."""
    wrap(owner, name, lambda real: lambda *args, **kwargs: pretended(*args, **kwargs))


def for_program(owner: Any, name: str, pretended: Function) -> None:
    """Replace a function for the program's calls alone."""
    wrap(owner, name, lambda real: lambda *args, **kwargs: (pretended if program_asks() else real)(*args, **kwargs))


def show(module: ModuleType, values: dict[str, Any]) -> None:
    """Give the program other values for a module's classes and constants. PyTorch compares its own by identity."""

    def attribute(name: str) -> property:
        def read(module: ModuleType) -> Any:
            return values[name] if program_reads() else vars(module)[name]

        def write(module: ModuleType, value: Any) -> None:
            values[name] = vars(module)[name] = value

        return property(read, write)

    attributes = {name: attribute(name) for name in values if name in vars(module)}
    module.__class__ = type("module", (type(module),), attributes)


def stand_in(real: type, build: Function) -> type:
    """A class that passes for `real` in `isinstance` and in annotations, and whose instances come from `build`."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return build(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return StandIn(real.__name__, (), {"__module__": real.__module__})
