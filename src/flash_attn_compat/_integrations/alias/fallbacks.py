"""Serving the modules that are ours only if nobody else has them, such as flash-attn's optional extensions."""

from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from .finder import Finder
from .names import FA3_FALLBACKS, FALLBACKS, is_package


class FallbackFinder:
    """It comes last in `sys.meta_path`, so a real module, or a project's own `rotary_emb.py`, is found first."""

    def __init__(self, alias: Finder) -> None:
        self.alias = alias

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.alias.active or not (name in FALLBACKS or (self.alias.fa3 and name in FA3_FALLBACKS)):
            return None
        return ModuleSpec(name, self, is_package=is_package(name, FALLBACKS))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        (source,) = (FALLBACKS | FA3_FALLBACKS)[module.__name__]
        ours = vars(import_module(f"flash_attn_compat.{source}"))
        vars(module).update({name: ours[name] for name in ours if name == "__version__" or not name.startswith("_")})
