"""Decorators that accept what earlier releases of flash-attn took, while the signature shown stays 2.8's."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable)


def renamed_fields(**new_names: str) -> Callable[[T], T]:
    """Let a class take each old name as a keyword, and have it as an attribute."""

    def decorate(cls: Any) -> Any:
        init = cls.__init__

        def translate(self: Any, *args: Any, **kwargs: Any) -> None:
            old = {new_names[name]: kwargs.pop(name) for name in new_names if name in kwargs}
            init(self, *args, **kwargs, **old)

        cls.__init__ = _disguised(translate, init)
        for old, new in new_names.items():
            setattr(cls, old, _forwarded(new))
        return cls

    return decorate


def _forwarded(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def _disguised(wrapper: Any, function: Any) -> Any:
    """Callers pick their arguments with `inspect.getfullargspec`, which does not follow `__wrapped__`."""
    wrapper.__signature__ = inspect.signature(function)
    return wraps(function)(wrapper)
