"""Names that few callers need, and that importing the package should not pay for."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def served_from(source: str, owner: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module `owner`, which gives it the names that `source`, in this folder, exports."""

    def find(name: str) -> Any:
        if not name.startswith("__"):  # the import system asks for these
            module = import_module(f".{source}", __package__)
            if name in module.__all__:
                return getattr(module, name)
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")

    return find
