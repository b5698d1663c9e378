"""Reading what `provide` has installed. `wheel.py` writes it."""

import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")
MARKER = "PLACEHOLDER"  # a file in the placeholder's package, which holds the version that it stands for
START = "_flash_attn_compat_start"
KEPT = "_flash_attn_compat_options.txt"  # beside that module
IN_BUILDS = "_FLASH_ATTN_COMPAT_PLACEHOLDER"  # `run` sets it to the options of a placeholder that a build may give


def check_known(version: str) -> None:
    release = [int(part) for part in re.findall(r"\d+", version)[:2]]
    if "!" in version or not [0, 2] <= release <= [2, 8]:
        raise ValueError(f"we cannot behave as flash-attn {version}; the releases that we know are 0.2 to 2.8")


def is_placeholder_package(spec: ModuleSpec | None) -> bool:
    return spec is not None and spec.origin is not None and Path(spec.origin).with_name(MARKER).is_file()


def has_real_package() -> bool:
    spec = PathFinder.find_spec("flash_attn")
    return spec is not None and spec.origin is not None and not is_placeholder_package(spec)


def placeholder_version() -> str | None:
    """None if no placeholder is installed, or a real flash-attn comes before it."""
    spec = PathFinder.find_spec("flash_attn")
    if spec is None or not is_placeholder_package(spec):
        return None
    return Path(str(spec.origin)).with_name(MARKER).read_text()


def kept_options() -> str | None:
    """The options that were given to `provide`, encoded. None if it has not been run in this environment."""
    spec = PathFinder.find_spec(START, [folder for folder in sys.path if folder != str(STARTUP)])
    file = spec and Path(str(spec.origin)).with_name(KEPT)
    return file.read_text() if file and file.is_file() else None
