"""Serving the optional extensions in flash-attn's repository, which are modules outside its package."""

from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from .finder import Finder
from .names import OPTIONAL_EXTENSIONS, PACKAGE, module_name


class ExtensionFinder:
    """It comes last in `sys.meta_path`, so a compiled extension, or a project's own `rotary_emb.py`, is found first."""

    def __init__(self, alias: Finder) -> None:
        self.alias = alias

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in OPTIONAL_EXTENSIONS or not self.alias.active:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = import_module(module_name(PACKAGE / "_upstream" / "extensions" / module.__name__))
        vars(module).update({name: value for name, value in vars(ours).items() if not name.startswith("_")})
