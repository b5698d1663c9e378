"""`install(packages=[...])`: the attention of other packages that exist only for CUDA. See docs/models.md."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from ..after_import import find_behind


class Package(NamedTuple):
    version: str  # the release whose signatures we follow
    entries: str  # the modules from which programs take its attention functions
    others: str = ""  # its other modules that we serve. Each has all of our names for the package


PACKAGES = {
    "xformers": Package(
        "0.0.35",
        "xformers.ops xformers.ops.fmha",
        "xformers xformers.version xformers.ops.swiglu_op xformers.ops.indexing xformers.ops.fmha.attn_bias "
        "xformers.ops.fmha.common xformers.ops.fmha.cutlass xformers.ops.fmha.flash",
    ),
    "sageattention": Package("2.2.0", "sageattention", "sageattention.core"),
    "block_sparse_attn": Package("0.0.2", "block_sparse_attn", "block_sparse_attn.block_sparse_attn_interface"),
}


def serve(names: Sequence[str]) -> None:
    finder = next((finder for finder in sys.meta_path if isinstance(finder, _Finder)), None)
    if finder is None:
        sys.meta_path.insert(0, finder := _Finder())
    for name in set(names) - finder.wanted:
        finder.wanted.add(name)
        if sys.modules.get(name) and not finder.back_up_real(name):
            _forget(name)


class _Finder:
    def __init__(self) -> None:
        self.wanted: set[str] = set()
        self.real: set[str] = set()  # those of them that are installed and work, or are being tried

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top not in self.wanted or top in self.real:
            return None
        if name in _modules(top):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":  # `importlib.util.find_spec` expects None
            reason = f"flash_attn_compat serves only the attention of {top}"
            raise ModuleNotFoundError(f"No module named {name!r}: {reason}", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, top = module.__name__, module.__name__.partition(".")[0]
        if name == top and (spec := find_behind(self, top, None)) and spec.origin:
            del sys.modules[top]
            if self.back_up_real(top):
                return  # an import returns whatever is in sys.modules
            _forget(top)
            sys.modules[top] = module
        vars(module).update(import_module(f".{top}", __name__).NAMES, __version__=PACKAGES[top].version)
        for child in _modules(top):
            if child.rpartition(".")[0] == name:
                import_module(child)

    def back_up_real(self, top: str) -> bool:
        """Send us the calls that the real package cannot serve. False if it does not load, or has no attention."""
        self.real.add(top)
        with suppress(Exception):  # a package that was built for CUDA fails in many ways without it
            entries = [import_module(entry) for entry in PACKAGES[top].entries.split()]
            ours = import_module(f".{top}", __name__).ATTENTION_FUNCTIONS
            if import_module(".beside_real", __name__).back_up(entries, ours):
                return True
        self.real.remove(top)
        return False

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """diffusers and others look for a package's metadata."""
        from ..alias.distributions import Distribution

        name = str(getattr(context, "name", None) or "").lower().replace("-", "_")
        if getattr(context, "path", sys.path) is sys.path:  # an installer asks folder by folder, and is told the truth
            for top in sorted(self.wanted & {name} if name else self.wanted):
                if not getattr(find_behind(self, top, None), "origin", None):
                    yield Distribution(top, PACKAGES[top].version, top)


def _modules(top: str) -> list[str]:
    return f"{PACKAGES[top].entries} {PACKAGES[top].others}".split()


def _forget(top: str) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == top]:
        del sys.modules[name]
