"""A real package gets each call first."""

from collections.abc import Callable, Sequence
from functools import wraps
from types import ModuleType
from typing import Any

import torch

Function = Callable[..., Any]
_REFUSALS = AssertionError, NotImplementedError, ValueError  # what their checks raise, before any kernel runs


def back_up(modules: Sequence[ModuleType], functions: dict[str, Function]) -> bool:
    """Whether the modules have any of the functions."""
    found = [(module, name) for module in modules for name in functions if hasattr(module, name)]
    for module, name in found:
        setattr(module, name, _backed_up(getattr(module, name), functions[name]))
    return bool(found)


def _backed_up(real: Function, ours: Function) -> Function:
    foreign = set()  # the devices and dtypes on which it failed for want of CUDA

    @wraps(real)
    def attend(*args: Any, **kwargs: Any) -> Any:
        q: Any = args[0] if args else kwargs.get("query", kwargs.get("q"))
        if not isinstance(q, torch.Tensor) or q.is_cuda:
            try:
                return real(*args, **kwargs)
            except _REFUSALS:
                pass
        elif not torch.compiler.is_compiling() and (q.device, q.dtype) not in foreign:
            try:
                return real(*args, **kwargs)
            except Exception:
                foreign.add((q.device, q.dtype))
        return ours(*args, **kwargs)

    return attend
