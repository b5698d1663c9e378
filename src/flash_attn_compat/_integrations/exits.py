"""The exception that ended the program, for a function that runs at exit."""

import gc
import sys
from functools import cache, wraps
from typing import Any, NoReturn

_exits: list[SystemExit] = []


def failure() -> BaseException | None:
    """None after a success, an interruption, a mistake on the command line (status 2) or an interactive session."""
    error = _exits[-1] if _exits else getattr(sys, "last_value", None)
    if isinstance(error, SystemExit) and error.code in (None, 0, 2, 130):
        return None
    return None if isinstance(error, KeyboardInterrupt) or hasattr(sys, "ps1") else error


@cache
def watch_exits() -> None:
    """Python records a crash, but has no hook for a SystemExit. It only reads its `code`, once no frame is left."""
    if sys.implementation.name != "cpython":
        return
    (attributes,) = gc.get_referents(vars(SystemExit))
    slot = attributes["code"]

    def code(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            _exits.append(error)
        return slot.__get__(error)

    attributes["code"] = property(code, slot.__set__, slot.__delete__)
    if sys.version_info < (3, 12):  # their sys.exit makes no exception until something catches it
        leave = sys.exit

        @wraps(leave)
        def exit(status: Any = None, /) -> NoReturn:
            try:
                leave(status)
            except SystemExit:
                raise

        sys.exit = exit
