"""Noticing that the alias has come after the code that needed it."""

import sys
import warnings
from types import ModuleType

from .finder import Finder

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


def warn_if_late() -> None:
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    late = [name for name, module in list(sys.modules.items()) if _found_none(name, module)]
    problems = [f"{', '.join(late)} already decided that flash-attn is missing"] if late else []
    if sys.modules.get("flash_attn"):
        problems.append("the real flash-attn is already imported, and whatever imported it keeps it")
    if problems:
        warnings.warn(
            f"flash_attn_compat.install() came too late: {'; '.join(problems)}. Call it before your other imports, "
            "or start the program with `python -m flash_attn_compat run`.",
            RuntimeWarning,
            stacklevel=3,
        )


def _found_none(name: str, module: object) -> bool:
    if not isinstance(module, ModuleType) or name.startswith("flash_attn_compat"):
        return False
    names = object.__getattribute__(module, "__dict__")  # any other way would wake a lazy module
    return (
        any(names[key] is None or names[key] is False for key in _VERDICTS & names.keys())
        or names.get("RotaryEmbedding") is object  # ModernBERT in transformers 4
        # Up to transformers 4.50, a module whose search fails leaves the functions undefined.
        or (
            {"is_flash_attn_2_available", "_get_unpad_data"} <= names.keys()
            and not {"flash_attn_func", "_lazy_imports"} & names.keys()
        )
    )
