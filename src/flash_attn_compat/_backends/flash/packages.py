"""Finding the installed generations of flash-attn, and the GPU that they would run on."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from ..._core import real_flash_attn as vendor
from ..._core.dispatch import torch_private


class Gpu(NamedTuple):
    arch: int  # 10 * major + minor of the compute capability; meaningless on ROCm
    rocm: bool = False

    def __str__(self) -> str:
        return "ROCm" if self.rocm else f"sm_{self.arch}"


class Package(NamedTuple):
    version: Version
    functions: dict[str, Callable[..., Any]]  # by role, such as "forward"
    parameters: dict[str, frozenset[str]]  # by role. They tell releases apart where versions do not
    disabled: frozenset[str] = frozenset()  # what this build was compiled without

    def call(self, role: str, **arguments: Any) -> Any:
        """An argument that this release lacks is left out if it is None. Otherwise the release raises for it."""
        known = self.parameters[role]
        return self.functions[role](**{name: x for name, x in arguments.items() if x is not None or name in known})

    def window(self, role: str, left: int, right: int) -> dict[str, Any]:
        """The arguments for a mask, which releases spell in several ways. A right side of 0 goes in as causal."""
        known, sides = self.parameters[role], (left, right or -1)
        causal = {"is_causal" if "is_causal" in known else "causal": right == 0}
        if "window_size" in known:
            return {**causal, "window_size": sides}
        return {**causal, "window_size_left": sides[0], "window_size_right": sides[1]}


class Unusable(Exception):
    """A generation cannot serve this process. The text follows its name in a sentence."""


NOT_INSTALLED = "is not installed"


def gpu_of(device: torch.device) -> Gpu:
    if torch.version.hip:
        return Gpu(0, rocm=True)
    major, minor = torch.cuda.get_device_capability(device)
    return Gpu(10 * major + minor)


def import_module(name: str) -> ModuleType:
    try:
        return vendor.import_real(name)
    except Exception as error:  # a wheel built for another torch or CUDA raises all kinds
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise Unusable(NOT_INSTALLED) from error
        raise Unusable(f"is installed but fails to import ({type(error).__name__}: {error})") from error


def package(version: Version, module: ModuleType, **names: str) -> Package:
    """`names` gives the module's function for each role."""
    if missing := [name for name in names.values() if not hasattr(module, name)]:
        raise Unusable(f"{version} has no {module.__name__}.{missing[0]}")
    # Newer releases wrap these in a torch custom op. We are inside an operator already, so take the function itself.
    functions = {role: getattr(module, name) for role, name in names.items()}
    functions = {role: torch_private.without_dispatch(function) for role, function in functions.items()}
    parameters = {role: frozenset(inspect.signature(function).parameters) for role, function in functions.items()}
    return Package(version, functions, parameters)
