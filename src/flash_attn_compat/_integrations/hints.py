"""The next step, printed under the traceback of a program that an option of `run` would have saved."""

import re
import sys
import traceback
from collections.abc import Collection
from types import TracebackType
from typing import NamedTuple


class _Hint(NamedTuple):
    option: str  # as `install()` spells it
    symptom: str  # a pattern, searched for in the traceback and then the names that the failing function uses
    cause: str


# An error's message, or the source of a failed assertion, that mentions CUDA.
_NO_CUDA = (
    r"\n(?: +assert |(?:Exception|(?:Assertion|Attribute|NotImplemented|Runtime|Type|Value)Error): )"
    r"[^\n]*(?i:cuda|nccl|nvidia|gpu|accelerator device|dummy base class|0 active drivers)"
)
_HINTS = [
    _Hint(
        "legacy_unpad",
        r"ValueError: too many values to unpack \(expected 4.*unpad",
        "this code expects the four values that unpad_input returned before flash-attn 2.7",
    ),
    _Hint(
        "fa3",
        r"No module named 'flash_attn_(interface|3)'|FlashAttention3 has been toggled on",
        "this code imports FlashAttention-3, which is served only on request",
    ),
    _Hint("redirect_cuda", _NO_CUDA, "this code assumes CUDA, and can be run on another device"),
]
_BEFORE_2_7 = r"ValueError: not enough values to unpack \(expected 8, got 4.*_flash_attn_\w*forward"
# With CUDA redirected already: the symptom, and the way round.
_LIMITS = {
    r"(?:ImportError|ModuleNotFoundError|OSError): [^\n]*?(lib(?:cu[bdfs]|nv|nccl)[\w.]*|[\w.]*_cuda[\w.]*)": (
        "{} is compiled for CUDA and cannot be redirected. Turn on the program's plain PyTorch path, which is usually "
        "an option that turns fused or custom kernels off."
    ),
    r"Could not run '([\w:.]+)' with arguments from the '(?!CUDA)": "PyTorch has {} for CUDA, but not for this device.",
    r"No module named '(triton)'": "this program's kernels can run in Triton's interpreter, once {} is installed.",
    r"(not compiled with CUDA|not linked with support for cuda|no NVIDIA driver|attribute '_cuda_)": (
        "the call above is not one that is redirected. If the program calls install(), move that above its imports."
    ),
}


def hint_on_crash(options: Collection[str]) -> None:
    """`options` are those that are on already."""
    print_traceback = sys.excepthook

    def print_with_hints(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        print_traceback(kind, error, trace)
        text = "".join(traceback.format_exception(error))
        names = _names_in_last_frame(trace)
        for option, symptom, cause in _HINTS:
            if option == "redirect_cuda" and _has_cuda():
                continue
            if option not in options and re.search(symptom, f"{text}\n# {names}", re.DOTALL):
                command = f"python -m flash_attn_compat run --{option.replace('_', '-')}"
                print(f"flash_attn_compat: {cause}. Start it with `{command}`.", file=sys.stderr)
        if re.search(_BEFORE_2_7, f"{text}\n# {names}", re.DOTALL):
            print(
                "flash_attn_compat: this code expects the private functions of flash-attn 2.6. To get them, run "
                "`python -m flash_attn_compat provide --version 2.6.3` once.",
                file=sys.stderr,
            )
        for symptom, advice in _LIMITS.items():
            if "redirect_cuda" in options and (found := re.search(symptom, text)):
                print(f"flash_attn_compat: {advice.format(found[1])}", file=sys.stderr)

    sys.excepthook = print_with_hints


def _names_in_last_frame(trace: TracebackType | None) -> list[str]:
    """A traceback may show no source, or only the first line of a statement."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(trace)]
    return [name for code in codes[-1:] for name in (*code.co_names, *code.co_varnames)]


def _has_cuda() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_available())
