"""Decorators that accept what earlier releases of flash-attn took, while the signature shown stays today's."""

import inspect
from collections.abc import Callable, Sequence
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

        cls.__init__ = disguised(translate, init)
        for old, new in new_names.items():
            setattr(cls, old, _forwarded(new))
        return cls

    return decorate


def earlier_order(recognise: Callable[..., Sequence[str] | None]) -> Callable[[T], T]:
    """`recognise` sees the positional arguments after the first three, and names those in an earlier order."""

    def decorate(function: Any) -> Any:
        def translate(*args: Any, **kwargs: Any) -> Any:
            names = recognise(*args[3:]) if len(args) > 3 else None
            if names is None:
                return function(*args, **kwargs)
            if len(args) > 3 + len(names):
                raise TypeError(f"the arguments after {names[-1]} must be given by keyword, as their order has changed")
            return function(*args[:3], **dict(zip(names[: len(args) - 3], args[3:], strict=True)), **kwargs)

        return disguised(translate, function)

    return decorate


def _forwarded(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def disguised(wrapper: Any, function: Any) -> Any:
    """Callers pick their arguments with `inspect.getfullargspec`, which does not follow `__wrapped__`."""
    wrapper.__signature__ = inspect.signature(function)
    return wraps(function)(wrapper)
