"""Accepting what FlashAttention-3's private passes have taken since flash-attn 2.8.3."""

import inspect
from collections.abc import Callable
from typing import Any

from .earlier_releases import T, disguised

_RENAMED = {"out_": "out", "is_causal": "causal"}
_LATER_NAMES = frozenset({"window_size_left", "window_size_right", *_RENAMED})


def later_arguments(last_required: str, returns: Callable[[Any], Any] = lambda result: result) -> Callable[[T], T]:
    """Later releases split `window_size` in two, rename two arguments, and need only those up to `last_required`.

    `returns` converts the result for such a caller.
    """

    def decorate(function: Any) -> Any:
        names = list(inspect.signature(function).parameters)
        window = names.index("window_size")
        defaults = dict.fromkeys(names[names.index(last_required) + 1 : window]) | {"causal": False}

        def translate(*args: Any, **kwargs: Any) -> Any:
            split_by_position = len(args) > window and isinstance(args[window], int)
            omitted = [name for name in names[len(args) : window] if name in defaults and name not in kwargs]
            if not (split_by_position or omitted or any(name in _LATER_NAMES for name in kwargs)):
                return function(*args, **kwargs)
            later_names = [*names[:window], "window_size_left", "window_size_right", *names[window + 1 :]]
            order = later_names if split_by_position else names
            if len(args) > len(order):
                raise TypeError(f"{function.__name__}() takes at most {len(order)} positional arguments")
            by_position = dict(zip(order[: len(args)], args, strict=True))
            given = dict(**by_position, **{_RENAMED.get(name, name): value for name, value in kwargs.items()})
            if "window_size" not in given:
                given["window_size"] = given.pop("window_size_left", -1), given.pop("window_size_right", -1)
            return returns(function(**defaults | given))

        return disguised(translate, function)

    return decorate
