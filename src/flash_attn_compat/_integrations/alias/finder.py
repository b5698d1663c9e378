"""The alias's place in Python's import system."""

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..after_import import find_behind
from ..pip.placeholder import is_placeholder_package
from .names import FA2, FA2_EXTENSION, FA3, is_package, source_file


class Finder:
    """Finds and loads the alias's modules. _core/real_flash_attn.py knows it by its first attribute."""

    is_flash_attn_compat_alias = True

    def __init__(self) -> None:
        self.fa3 = self.legacy_unpad = False
        self.table = FA2 | {
            name: ours for name, ours in FA2_EXTENSION.items() if not (name in sys.modules or find_spec(name))
        }
        self.active = True
        self.lock = threading.RLock()
        self.real = self._take(self.table)  # a real flash-attn's modules, while ours have their names

    def serve_fa3(self) -> None:
        self.fa3 = True
        self.table |= FA3
        self.real |= self._take(FA3)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Give the names back to a real flash-attn, whose modules import each other by them."""
        with self.lock:
            if not self.active:
                yield
                return
            ours, self.active = self._take(self.table), False
            sys.modules.update(self.real)
            if is_placeholder_package(find_behind(self, "flash_attn", None)) and not self._real_spec("flash_attn.cute"):
                sys.modules["flash_attn"] = None  # type: ignore[assignment]  # Python's word for "not installed"
            try:
                yield
            finally:
                self.real, self.active = self._take(self.table), True
                sys.modules.update(ours)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.active or not name.startswith("flash_attn"):
            return None
        if name not in self.table:
            # `importlib.util.find_spec` asks too, and expects None.
            importing = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
            if importing and name.startswith("flash_attn.") and find_behind(self, name, path) is None:
                raise ModuleNotFoundError(
                    f"No module named {name!r}: flash_attn is an alias of flash_attn_compat here, which lacks this "
                    "module. Only the real flash-attn can provide it; the two can be installed side by side.",
                    name=name,
                )
            return None
        spec = ModuleSpec(name, self, origin=str(source_file(self.table[name])))  # type: ignore[arg-type]
        spec.has_location = True
        if is_package(name, self.table):  # the modules that we lack are looked for in the real package
            spec.submodule_search_locations = self._real_folders(name)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from .contents import fill  # imports torch

        name = module.__name__
        has_real = (spec := self._real_spec(name)) is not None and not is_placeholder_package(spec)
        fill(module, self.table[name], has_real=has_real, legacy_unpad=self.legacy_unpad)
        if FA3.get(name) and not self._may_load_compiled_fa3():
            import_module("flash_attn_3._C")  # as upstream's does, which defines its operators

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        from .distributions import announced  # importlib.metadata would double the time that Python takes to start

        return announced(context, self.fa3) if self.active else iter(())

    def _take(self, names: Iterable[str]) -> dict[str, ModuleType]:
        return {name: module for name in names if (module := sys.modules.pop(name, None)) is not None}

    def _real_spec(self, name: str) -> ModuleSpec | None:
        parent, _, child = name.rpartition(".")
        return PathFinder.find_spec(child, self._real_folders(parent)) if parent else find_behind(self, name, None)

    def _may_load_compiled_fa3(self) -> bool:
        """It would abort the process on finding its operators defined already. xformers may bundle a copy."""
        return bool(self._real_spec("flash_attn_3") or self._real_folders("xformers.flash_attn_3"))

    def _real_folders(self, package: str) -> list[str]:
        top, *parts = package.split(".")
        spec = find_behind(self, top, None)
        folders = (Path(root, *parts) for root in (spec and spec.submodule_search_locations) or ())
        return [str(folder) for folder in folders if folder.is_dir()]
