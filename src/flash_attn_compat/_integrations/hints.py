"""The next step, printed at the exit of a program that an option of `run` might have saved."""

import atexit
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from functools import cache, wraps
from itertools import product
from types import ModuleType
from typing import Any

from .after_import import after_import
from .exits import failure, watch_exits
from .options import OPTIONS, current
from .siblings import PACKAGES

# For an option that is off: a pattern to search for in the traceback and then in the names that the failing function
# uses, and what it means.
_SYMPTOMS = {
    "legacy_unpad": (
        r"ValueError: too many values to unpack \(expected 4.*unpad",
        "this code expects the four values that unpad_input returned before flash-attn 2.7",
    ),
    "fa3": (
        r"No module named 'flash_attn_(interface|3)'|FlashAttention3 has been toggled on",
        "this code imports FlashAttention-3, which is served only on request",
    ),
    "redirect_cuda": (  # an error's message or a failed assertion that mentions CUDA, or a line that uses torch's
        r"\n(?: +assert |(?:Exception|SystemExit|(?:Assertion|Attribute|NotImplemented|Runtime|Type|Value)Error): )"
        r"[^\n]*(?i:cuda|nccl|nvidia|gpu|accelerator device|dummy base class|0 active drivers)"
        r"|\n {4}[^\n]*torch\.(?:version\.|backends\.)?cud(?:a|nn)\b",
        "this code assumes CUDA, and can be run on another device",
    ),
}
_NEEDS_PACKAGE = (  # it is missing, or fails as it is imported
    r"No module named '{0}(?:_cuda)?['.]|\n\w*Error: [^\n]*(?i:install|require)[^\n]*(?i:{0})"
    r"|\n\w*Error: (?i:{0}) is (?:required|not)|[/\\]{0}[/\\][^\n]*in <module>"
)
_BEFORE_2_7 = r"ValueError: not enough values to unpack \(expected 8, got 4.*(_flash_attn_\w*forward|fwd)"
# With CUDA redirected already: the symptom, and the way round.
_COMPILED = (
    r"lib(?:cu[bdfs]|nv|nccl)[\w.]*|[\w.]*_cuda[\w.]*|(?<=')[\w.]+(?:[._]C|_kernels|_ext)(?=')"
    r"|(?<=')(?:apex|cupy|pycuda|transformer_engine|deep_ep|grouped_gemm|megablocks)\b"
)
_PLAIN_PATH = (
    "cannot be redirected. Turn on the program's plain PyTorch path, which is usually an option that turns fused or "
    "custom kernels off."
)
_LIMITS = {
    r"(lib(?:c10|torch)_cuda\.so)": "a package needs {} of PyTorch's CUDA build. Install that package's CPU build.",
    rf"(?:Import|ModuleNotFound|OS)Error: [^\n]*?({_COMPILED})": f"{{}} is compiled for CUDA and {_PLAIN_PATH}",
    r"(nvcc|CUDA_HOME)": f"this program compiles CUDA code, which {_PLAIN_PATH}",
    r"Could not run '([\w:.]+)' with arguments from the '(?!CUDA)": "PyTorch has {} for CUDA, but not for this device.",
    r"No module named '(triton)'": "this program's kernels can run in Triton's interpreter, once {} is installed.",
    r"(not compiled with CUDA|not linked with support for cuda|no NVIDIA driver|attribute '_cuda_)": (
        "the call above is not one that is redirected. If the program calls install(), move that above its imports."
    ),
}
_BECAUSE_OF_FA3 = (
    "--fa3 let this code import FlashAttention-3. If it was written for the first betas, whose functions returned "
    "(out, lse), that may be the cause. Try it without --fa3."
)


class _Seen:
    question: str | None = None  # where the program first asked for CUDA and was told that there is none


@cache
def hint_on_crash() -> None:
    """At exit and not in `sys.excepthook`, because programs replace that, or catch their errors and exit."""
    if "redirect_cuda" not in current():
        after_import("torch", _note_questions)
    watch_exits()
    atexit.register(_print_hints)


def hints(error: BaseException, options: Collection[str], question: str | None = None) -> Iterator[str]:
    """`options` are those that are on."""
    text = "".join(["\n", *traceback.format_exception(error), f"\n# {_names_in_last_frame(error)}"])
    causes = {name: cause for name, (symptom, cause) in _SYMPTOMS.items() if re.search(symptom, text, re.DOTALL)}
    needed = [name for name in PACKAGES if re.search(_NEEDS_PACKAGE.format(name), text)]
    needed += ["xformers"] * ("No operator found for `memory_efficient_attention" in text)
    for name in sorted(set(needed) - set(current().get("packages", ()))):
        yield f"this code needs {name}, whose attention is served by `python -m flash_attn_compat run --with {name}`."
    if question and not (causes or needed):
        causes["redirect_cuda"] = f"{question} asked for CUDA and found none, which may be why this failed"
    for name, cause in causes.items():
        if name not in options and not (name == "redirect_cuda" and _has_cuda()):
            flag = OPTIONS[name].flag
            step = f"Start it with `python -m flash_attn_compat run {flag}`, or give `provide` that option."
            yield f"{cause}. {f'Put {flag} before the name of the program.' if flag in sys.argv else step}"
    if re.search(_BEFORE_2_7, text, re.DOTALL):
        yield (
            "this code expects the private functions of flash-attn 2.6. To get them, run "
            "`python -m flash_attn_compat provide --version 2.6.3` once."
        )
    if "redirect_cuda" in options and "cannot be redirected" not in text:  # such an error explains itself
        limits = ((re.search(symptom, text), advice) for symptom, advice in _LIMITS.items())
        yield from [advice.format(found[1]) for found, advice in limits if found][:1]
    imported_fa3 = sys.modules.keys() & {"flash_attn_interface", "flash_attn_3.flash_attn_interface"}
    if "fa3" in options and imported_fa3 and not isinstance(error, OSError | ImportError):
        yield _BECAUSE_OF_FA3


def _print_hints() -> None:
    if (error := failure()) is not None:
        for hint in hints(error, current(), _Seen.question):
            print(f"flash_attn_compat: {hint}", file=sys.stderr)


def _note_questions(torch: ModuleType) -> None:
    if "torch._dynamo" not in sys.modules:  # it knows these functions by identity, and would trace into new ones
        for owner, name in product((torch.cuda, torch.accelerator), ("is_available", "device_count")):
            setattr(owner, name, _noting_no(getattr(owner, name)))


def _noting_no(ask: Callable[[], Any]) -> Callable[[], Any]:
    @wraps(ask)
    def answer() -> Any:
        if not (result := ask()) and not _Seen.question:
            caller = sys._getframe(1)
            if str(caller.f_globals.get("__name__")).partition(".")[0] not in ("torch", "flash_attn_compat"):
                _Seen.question = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        return result

    return answer


def _names_in_last_frame(error: BaseException) -> list[str]:
    """A traceback may show no source, or only the first line of a statement."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [name for code in codes[-1:] for name in (*code.co_names, *code.co_varnames)]


def _has_cuda() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_available())
