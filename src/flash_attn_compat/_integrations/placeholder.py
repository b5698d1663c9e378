"""The placeholder distribution named flash-attn, once installed: recognising it, and what it runs.

cli/provide.py writes it.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

LOCAL_VERSION = "compat"
MARKER = "PLACEHOLDER"  # a file in its package, which holds the version that it stands for


def is_placeholder_package(spec: ModuleSpec | None) -> bool:
    return spec is not None and spec.origin is not None and Path(spec.origin).with_name(MARKER).is_file()


def placeholder_version() -> str | None:
    """Without the local part. None if no placeholder is installed, or a real flash-attn comes before it."""
    spec = PathFinder.find_spec("flash_attn")
    if spec is None or not is_placeholder_package(spec):
        return None
    return Path(str(spec.origin)).with_name(MARKER).read_text()


def become_the_alias() -> None:
    """Its package calls this, in a Python that was already running when it was installed."""
    if not any(hasattr(finder, "is_flash_attn_compat_alias") for finder in sys.meta_path):
        del sys.modules["flash_attn"]
        import_module(".alias", __package__).serve()
        import_module("flash_attn")
