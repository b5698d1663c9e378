"""Reaches flash_attn_compat's integrations while Python starts, without waiting for torch.

The placeholder that `python -m flash_attn_compat provide` installs holds a copy of this file.
"""

import sys
from importlib import import_module, util


def call(module: str, function: str) -> None:
    """Does nothing in an environment that lacks the package."""
    package = util.find_spec("flash_attn_compat")
    if package is None or package.origin is None:
        return
    # The package's __init__ imports torch, so an empty package stands in for it while the module loads.
    empty = util.module_from_spec(package)
    sys.modules.setdefault(package.name, empty)
    try:
        loaded = import_module(f"{package.name}._integrations.{module}")
    finally:
        if sys.modules[package.name] is empty:
            del sys.modules[package.name]
    getattr(loaded, function)()
