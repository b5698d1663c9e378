"""Decorators that accept what earlier releases of flash-attn took, while the signature shown stays today's."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch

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


def forward_with_window_size(function: T) -> T:
    """A private forward pass that is given `window_size=`, as before 2.7, returns that time's eight values."""

    def translate(*args: Any, **kwargs: Any) -> Any:
        if "window_size" not in kwargs:
            return function(*args, **kwargs)
        out, *others = function(*args, **_split_window(kwargs))
        q, k, v = (args[place] if place < len(args) else kwargs[name] for place, name in enumerate("qkv"))
        return out, q, k, v, out, *others

    return disguised(translate, function)


def backward_with_window_size(function: T) -> T:
    """A private backward pass that is given `window_size=`, as before 2.7, returns (dq, dk, dv, softmax_d)."""
    signature = inspect.signature(function)

    def translate(*args: Any, **kwargs: Any) -> Any:
        if "window_size" not in kwargs:
            return function(*args, **kwargs)
        given = signature.bind(*args, **{"deterministic": False} | _split_window(kwargs)).arguments
        buffers = {f"d{x}": torch.empty_like(given[x]) if given[f"d{x}"] is None else given[f"d{x}"] for x in "qkv"}
        return *buffers.values(), function(**given | buffers)

    return disguised(translate, function)


def with_window_size(function: T) -> T:
    """A private pass for callers that are known to expect the results from before 2.7, even if they give no window."""
    place = list(inspect.signature(function).parameters).index("window_size_left")

    def translate(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= place and "window_size_left" not in kwargs:
            kwargs.setdefault("window_size", (-1, -1))
        return function(*args, **kwargs)

    return disguised(translate, function)


def _split_window(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Softcap and ALiBi came in later releases than the window."""
    others = {"softcap": 0.0, "alibi_slopes": None, **kwargs}
    left, right = others.pop("window_size")
    return dict(**others, window_size_left=left, window_size_right=right)


def _forwarded(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def disguised(wrapper: Any, function: Any) -> Any:
    """Callers pick their arguments with `inspect.getfullargspec`, which does not follow `__wrapped__`."""
    wrapper.__signature__ = inspect.signature(function)
    return wraps(function)(wrapper)
