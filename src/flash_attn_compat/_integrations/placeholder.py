"""The placeholder distribution named flash-attn, once installed: recognising it, and what it runs.

cli/provide.py writes it.
"""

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
