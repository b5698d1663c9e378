"""Who is told that there is CUDA, and the ways to replace a name."""

import functools
import sys
import warnings
from collections.abc import Callable
from dis import opname
from types import ModuleType
from typing import Any

from ..after_import import after_import

Function = Callable[..., Any]

# These choose compiled kernels by the device, so they are told the truth. All other code counts as the program.
_TOLD_THE_TRUTH = (
    "torch.", "flash_attn_compat.", "bitsandbytes.", "functorch.", "intel_extension_for_pytorch.", "kernels.",
    "safetensors.", "tilelang.", "torch_npu.", "torchao.", "torchaudio.", "torchvision.", "triton.", "xformers.",
    "deepspeed.ops.op_builder.", "transformers.generation.continuous_batching.", "transformers.integrations.moe.",
)  # fmt: skip
# These print the device, count the GPUs, insist on one, save its generator and autocast, or time with CUDA events.
_PROGRAMS_TOO = (
    "torch._tensor_str", "torch.distributed.run", "torch.nn.modules.batchnorm", "torch.random",
    "torch.nn.parallel.data_parallel", "torch.nn.parallel.parallel_apply", "torch.utils.checkpoint", "triton.testing",
)  # fmt: skip
# To these the CPU is the device that they compute on, and never a host.
_WITHOUT_A_HOST = (
    "flash_attn_compat.", "torch._decomp.", "torch._dynamo.", "torch._functorch.", "torch._higher_order_ops.",
    "torch._inductor.", "torch._prims", "torch._refs.", "torch._subclasses.", "torch.amp.", "torch.distributed.",
    "torch.fx.", "triton.",
)  # fmt: skip
_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
REPLACED: dict[Function, Function] = {}  # the original of each replacement
PRETENDED: dict[Function, Function] = {}  # for those that `for_program` made, what the program gets


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


def always(value: Any) -> Function:
    return lambda *args, **kwargs: value


def attempt(step: Function, *args: Any) -> None:
    """A name that another release of a library lacks costs one step of the redirection, and never the import."""
    try:
        step(*args)
    except (AttributeError, ImportError, TypeError) as error:
        message = f"flash_attn_compat: a part of CUDA is not redirected with this release of PyTorch or Triton: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def on_import(name: str, step: Function) -> None:
    after_import(name, functools.partial(attempt, step))


def is_program(module_globals: dict[str, Any]) -> bool:
    return _is_program(module_globals.get("__name__"))


@functools.cache
def _is_program(name: str | None) -> bool:
    return name in _PROGRAMS_TOO or not f"{name}.".startswith(_TOLD_THE_TRUTH)


def has_a_host() -> bool:
    """Whether the CPU is the host to the nearest caller outside the redirection."""
    frame: Any = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__", __name__)).startswith(__package__):
        frame = frame.f_back
    return not f"{frame.f_globals.get('__name__')}.".startswith(_WITHOUT_A_HOST)


def program_asks(depth: int = 1) -> bool:
    """Whether the function that calls this one was called by the program."""
    frame = sys._getframe(depth).f_back
    while frame and "__name__" not in frame.f_globals:  # code under `eval` or `exec` belongs to whoever runs it
        frame = frame.f_back
    return frame is None or is_program(frame.f_globals)


def wrap(owner: Any, name: str, wrapper: Callable[[Function], Function]) -> None:
    """Replace a function by `wrapper(function)`, if this release has it."""
    if real := getattr(owner, name, None):
        new = functools.wraps(real)(wrapper(real))
        if isinstance(owner, ModuleType):  # pickle finds a function by these
            new.__module__, new.__qualname__ = owner.__name__, name
        setattr(owner, name, new)
        REPLACED[new] = real


def for_all(owner: Any, name: str, pretended: Function) -> None:
    """Replace a function that is of no use to anyone without CUDA."""
    wrap(owner, name, lambda real: lambda *args, **kwargs: pretended(*args, **kwargs))


def for_program(owner: Any, name: str, pretended: Function) -> None:
    """Replace a function for the program's calls alone."""
    wrap(owner, name, lambda real: lambda *args, **kwargs: (pretended if program_asks() else real)(*args, **kwargs))
    if hasattr(owner, name):
        PRETENDED[getattr(owner, name)] = pretended


def show(module: ModuleType, values: dict[str, Any], is_told: Function = lambda: program_asks(2)) -> None:
    """Give the program other values for a module's classes and constants. PyTorch compares its own by identity."""

    def attribute(name: str) -> property:
        def read(module: ModuleType) -> Any:
            # torch.compile's guards read it too, from C++, while the program is making a call.
            code, place = sys._getframe(1).f_code, sys._getframe(1).f_lasti
            is_read = opname[code.co_code[place]] in _READS or "getattr" in code.co_names
            return values[name] if is_read and is_told() else vars(module)[name]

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
