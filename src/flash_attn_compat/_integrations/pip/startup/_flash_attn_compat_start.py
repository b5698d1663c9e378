"""Starts flash_attn_compat's alias in a new Python, without waiting for torch.

`python -m flash_attn_compat provide` installs a copy of this file, which outlives an upgrade of the package. So the
one function that it calls there has to keep its name. Every Python imports the copy, which therefore imports nothing
that `site` has not.
"""

import os
import sys


def start() -> bool:
    """False, in an environment that lacks the package."""
    from importlib import import_module, util

    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _Trigger]
    package = util.find_spec("flash_attn_compat")
    if package is None or package.origin is None:
        return False
    # The package's __init__ imports torch, so an empty package stands in for it while the module loads.
    empty = util.module_from_spec(package)
    sys.modules.setdefault(package.name, empty)
    try:
        installation = import_module("flash_attn_compat._integrations.installation")
    finally:
        if sys.modules[package.name] is empty:
            del sys.modules[package.name]
    installation.start()
    return True


def start_when_needed() -> None:
    if any(map(_concerns_us, sys.modules)) or os.path.isdir("flash_attn.egg-info"):  # a build without isolation
        start()
    elif _Trigger not in sys.meta_path:
        sys.meta_path.insert(0, _Trigger)  # type: ignore[arg-type]


def _concerns_us(name: str) -> bool:
    """Whether we serve or patch this top-level package. transformers looks for flash-attn without importing it."""
    if "." in name or "flash_attn_compat" in name:
        return False
    patched = "diffusers", "kernels", "pip", "torch", "transformers", "triton", "vllm", "xformers"
    return name in patched or "attn" in name or "attention" in name


class _Trigger:
    """It starts the alias, leaves `sys.meta_path`, and asks its question again."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        return sys.modules["importlib.util"].find_spec(name) if _concerns_us(name) and start() else None

    @staticmethod
    def find_distributions(context: object = None) -> object:
        if not (_concerns_us(getattr(context, "name", None) or "") and start()):
            return ()
        return __import__("importlib.metadata").metadata.distributions(context=context)
