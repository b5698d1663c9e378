"""Reaching a real flash-attn, whether or not our alias or our placeholder stands in front of it."""

import sys
from contextlib import ExitStack
from importlib import import_module, metadata
from types import ModuleType
from typing import Any


def import_real(name: str) -> ModuleType:
    """Import `flash_attn`, `flash_attn.cute`, `flash_attn_interface` or the like. ImportError if it is missing.

    Take what you need from the module that comes back: an import statement may give you the alias.
    """
    aliases: list[Any] = list(filter(_is_alias, sys.meta_path))
    with ExitStack() as stack:
        for finder in aliases:
            stack.enter_context(finder.suspended())
        module = import_module(name)
    # The program put us into sys.modules itself, or this very import made the placeholder start the alias.
    if module.__name__.partition(".")[0] == "flash_attn_compat" or _is_alias(module.__loader__):
        raise ModuleNotFoundError(f"{name} is flash_attn_compat under another name", name=name)
    return module


def real_version(distribution: str) -> str | None:
    """The version of `flash-attn`, `flash-attn-3` or the like, or None if it is not installed. Imports nothing."""
    return next((found.version for found in metadata.distributions(name=distribution) if not is_ours(found)), None)


def is_ours(distribution: metadata.Distribution) -> bool:
    """Whether it is the placeholder, or what the alias announces."""
    return "Generator: flash_attn_compat" in (distribution.read_text("WHEEL") or "")


def _is_alias(finder: Any) -> bool:
    return getattr(finder, "is_flash_attn_compat_alias", False)
