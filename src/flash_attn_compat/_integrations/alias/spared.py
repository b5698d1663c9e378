"""Libraries that would do worse for seeing all that the alias serves."""

import sys
from functools import wraps
from itertools import product
from types import ModuleType
from typing import Any

from ..after_import import after_import, around_import
from .finder import Finder


def spare_libraries(finder: Finder) -> None:
    # On finding flash-attn, xformers drops PyTorch's kernels for it, and refuses to import beside most versions.
    for package, module in product(("xformers.ops.fmha", "mslk.attention.fmha"), ("flash", "flash3")):
        around_import(f"{package}.{module}", lambda module: finder.suspended())
    after_import("anemoi.models.layers.attention", _hide_fa4_from_anemoi)


def _hide_fa4_from_anemoi(attention: ModuleType) -> None:
    """It prefers FlashAttention-4, and then drops softcap, ALiBi and dropout without a word."""
    wrapper: Any = getattr(attention, "FlashAttentionWrapper", None)
    if not (choose := getattr(wrapper, "_import_flash_attn", None)):
        return

    @wraps(choose)
    def choose_an_earlier_one(self: Any) -> Any:
        name, modules = "flash_attn.cute", sys.modules
        imported, modules[name] = modules.get(name), None  # type: ignore[assignment]
        try:
            return choose(self)
        finally:
            del modules[name]
            if imported is not None:
                modules[name] = imported

    wrapper._import_flash_attn = choose_an_earlier_one
