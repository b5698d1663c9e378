"""Which transformers is installed, and what to say about one that we do not know."""

import sys
import warnings
from importlib import import_module
from typing import Any

OLDEST_FOR_ALIAS, OLDEST_FOR_OUR_NAME, NEWEST_TESTED = (4, 36), (4, 57), (5, 27)


class UnknownVersion(RuntimeError):
    pass


def release() -> tuple[int, ...]:
    """(major, minor)"""
    return tuple(int(part) for part in _version().split(".")[:2])


def check_version(oldest: tuple[int, int], advice: str = "") -> None:
    if release() < oldest:
        raise UnknownVersion(f"This needs transformers {_text(oldest)} or later, not {_version()}.{advice}")
    if release() > NEWEST_TESTED:
        warnings.warn(
            f"flash_attn_compat was tested with transformers up to {_text(NEWEST_TESTED)}, and this is {_version()}. "
            'Going on; if a model misbehaves, compare it with attn_implementation="eager".',
            RuntimeWarning,
            stacklevel=1,  # so that it is shown once, whoever calls
        )


def private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise UnknownVersion(
            f"flash_attn_compat does not know transformers {_version()}, which has no {name}; "
            f"install transformers {_text(NEWEST_TESTED)} or a newer flash_attn_compat."
        )
    return getattr(owner, name)


def _version() -> str:
    # The package may still be importing, but sets its version first.
    return str((sys.modules.get("transformers") or import_module("transformers")).__version__)


def _text(release: tuple[int, int]) -> str:
    return "{}.{}".format(*release)
