"""Serving `import flash_attn` from this package."""

import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .after_import import after_import

_PACKAGE = Path(__file__).parents[1]


class _Release(NamedTuple):
    distribution: str
    version: str  # callers compare it as a string, so it has to look like upstream's
    modules: dict[str, str]  # upstream's module: our file


_FA2 = _Release(
    "flash-attn",
    "2.8.3",
    {
        "flash_attn": "__init__.py",
        "flash_attn.flash_attn_interface": "flash_attn_interface.py",
        "flash_attn.bert_padding": "bert_padding.py",
        "flash_attn.layers": "layers/__init__.py",
        "flash_attn.layers.rotary": "layers/rotary.py",
        "flash_attn.ops": "ops/__init__.py",
        "flash_attn.ops.triton": "ops/triton/__init__.py",
        "flash_attn.ops.triton.rotary": "ops/triton/rotary.py",
    },
)
_FA3 = _Release(
    "flash-attn-3",
    "3.0.0",
    {"flash_attn_interface": "fa3.py", "flash_attn_3": "__init__.py", "flash_attn_3.flash_attn_interface": "fa3.py"},
)

# What libraries call the outcome of their import-time search for flash-attn. None or False means that it failed.
_VERDICTS = {
    "flash_attn",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "_flash_attn_available",
    "has_flash_attn",
    "HAS_FLASH_ATTN",
    "FLASH_ATTN_AVAILABLE",
    "FLASH_ATTN_2_AVAILABLE",
}
# Once one of these has been imported, this function of huggingface/private.py runs on it.
_PATCHES = {
    "transformers.utils.import_utils": "report_available",
    "transformers.modeling_utils": "serve_flash_attention_2",
}


def serve(*, fa3: bool, legacy_unpad: bool) -> "_Finder":
    """Put the alias in place, or turn on one of its options."""
    finder = next((finder for finder in sys.meta_path if isinstance(finder, _Finder)), None)
    first = finder is None
    if finder is None:
        finder = _Finder()
        finder.serve(_FA2)
        sys.meta_path.insert(0, finder)
    if fa3 and _FA3 not in finder.releases:
        finder.serve(_FA3)
    if legacy_unpad and not finder.legacy_unpad:
        finder.legacy_unpad = True
        if padding := sys.modules.get("flash_attn.bert_padding"):
            finder.exec_module(padding)
    if first:
        for name in _PATCHES:
            after_import(name, _patch)
        _warn_if_late(finder)
    return finder


class _Distribution(metadata.Distribution):
    is_flash_attn_compat_alias = True

    def __init__(self, release: _Release) -> None:
        self.texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {release.distribution.replace('-', '_')}\n"
            f"Version: {release.version}\nSummary: An alias of flash_attn_compat\n",
            "top_level.txt": "\n".join(name for name in release.modules if "." not in name),
        }

    def read_text(self, filename: str) -> str | None:
        return self.texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return _PACKAGE.parent / path


class _Finder:
    """Finds and loads the alias's modules and distributions. core/vendor.py knows it by its first attribute."""

    is_flash_attn_compat_alias = True

    def __init__(self) -> None:
        self.releases: list[_Release] = []
        self.files: dict[str, str] = {}
        self.legacy_unpad = False
        self.real: dict[str, ModuleType] = {}  # a real flash-attn's modules, while ours have their names
        self.active = True
        self.lock = threading.RLock()

    @property
    def fa3(self) -> bool:
        return _FA3 in self.releases

    def serve(self, release: _Release) -> None:
        self.releases.append(release)
        self.files |= release.modules
        self.real |= _take(release.modules)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Give the names back to a real flash-attn, whose modules import each other by them."""
        with self.lock:
            if not self.active:
                yield
                return
            ours, self.active = _take(self.files), False
            sys.modules.update(self.real)
            try:
                yield
            finally:
                self.real, self.active = _take(self.files), True
                sys.modules.update(ours)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.active or name not in self.files:
            return None
        file = _PACKAGE / self.files[name]
        # A package's search path is empty, so a submodule that we do not list is not found.
        spec = ModuleSpec(name, self, origin=str(file), is_package=file.stem == "__init__")  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """A module of its own that holds our very functions, so calls pay nothing and patches stay local."""
        name, names = module.__name__, vars(module)
        file = Path(self.files[name])
        if file.stem != "__init__":
            ours = vars(import_module(".".join(["flash_attn_compat", *file.with_suffix("").parts])))
            names.update({key: ours[key] for key in ours if key in ("__all__", "__doc__") or not key.startswith("__")})
        if "." not in name:
            names["__version__"] = next(release.version for release in self.releases if name in release.modules)
        if name == "flash_attn":
            interface = import_module("flash_attn.flash_attn_interface")
            names.update({key: getattr(interface, key) for key in interface.__all__ if key.startswith("flash_attn_")})
        if name == "flash_attn.bert_padding" and self.legacy_unpad:
            names["unpad_input"] = names["unpad_input_legacy"]

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        context = context or metadata.DistributionFinder.Context()
        if self.active and context.path is sys.path:  # an installer asks folder by folder, and is told the truth
            wanted = context.name and context.name.lower().replace("_", "-").replace(".", "-")
            return (_Distribution(release) for release in self.releases if wanted in (None, release.distribution))
        return iter(())


def _take(names: dict[str, str]) -> dict[str, ModuleType]:
    taken = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    return {name: module for name, module in taken.items() if module is not None}


def _patch(module: ModuleType) -> None:
    private = import_module("flash_attn_compat.integrations.huggingface.private")
    try:
        getattr(private, _PATCHES[module.__name__])(module)
    except private.UnknownVersion as error:
        # Raising would break `import transformers` for a model that needs only the alias.
        warnings.warn(f"{error} `import flash_attn` is served all the same.", RuntimeWarning, stacklevel=1)


def _warn_if_late(finder: _Finder) -> None:
    late = []
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not name.startswith("flash_attn_compat"):
            names = object.__getattribute__(module, "__dict__")  # any other way would wake a lazy module
            failed = any(names[key] is None or names[key] is False for key in _VERDICTS & names.keys())
            # ModernBERT in transformers 4 leaves this behind instead.
            if failed or names.get("RotaryEmbedding") is object:
                late.append(name)
    problems = [f"{', '.join(late)} already decided that flash-attn is missing"] if late else []
    if finder.real:
        problems.append("the real flash-attn is already imported, and whatever imported it keeps it")
    if problems:
        warnings.warn(
            f"flash_attn_compat.install() came too late: {'; '.join(problems)}. Call it before your other imports, "
            "or start the program with `python -m flash_attn_compat run`.",
            RuntimeWarning,
            stacklevel=4,
        )
