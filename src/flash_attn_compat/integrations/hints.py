"""The next step, printed under the traceback of a program that an option of `run` would have saved."""

import re
import sys
import traceback
from collections.abc import Collection
from types import TracebackType
from typing import NamedTuple


class _Hint(NamedTuple):
    option: str  # as `install()` spells it
    symptom: str  # a pattern, searched for in the text of the traceback
    cause: str


_HINTS = [
    _Hint(
        "legacy_unpad",
        r"unpad_input.*\n.*ValueError: too many values to unpack \(expected 4",
        "this code expects the four values that unpad_input returned before flash-attn 2.7",
    ),
    _Hint(
        "fa3",
        r"No module named 'flash_attn_(interface|3)'",
        "this code imports FlashAttention-3, which is served only on request",
    ),
]


def hint_on_crash(options: Collection[str]) -> None:
    """`options` are those that are on already."""
    print_traceback = sys.excepthook

    def print_with_hints(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        print_traceback(kind, error, trace)
        text = "".join(traceback.format_exception(error))
        for option, symptom, cause in _HINTS:
            if option not in options and re.search(symptom, text, re.DOTALL):
                command = f"python -m flash_attn_compat run --{option.replace('_', '-')}"
                print(f"flash_attn_compat: {cause}. Start it with `{command}`.", file=sys.stderr)

    sys.excepthook = print_with_hints
