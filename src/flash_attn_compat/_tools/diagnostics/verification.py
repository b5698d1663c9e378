"""Verify mode: every forward pass of a running program is compared with the reference."""

import itertools
import os
import shlex
import subprocess
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..._core.append.op import APPEND
from ..._core.attention.request import Request
from ..._core.dispatch.op import Op, interceptors
from ..._core.dispatch.planner import Plan
from ..._core.precision import as_precise_as
from .comparison import check_indices, first_mismatch, first_saturated, moved, reference, without_spare_pages

SWITCH, SAVE = "FLASH_ATTN_COMPAT_VERIFY", "FLASH_ATTN_COMPAT_VERIFY_SAVE"
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[2], Path(torch.__file__).parent))


class VerificationError(RuntimeError):
    """A call disagreed with the reference, or its output was not finite."""

    call: int  # counted from 1
    caller: str
    backend: str
    sequence: int | None  # None for a padding token
    head: int
    row: int
    path: Path | None  # where the call was saved


class Verifier:
    """`calls` counts the calls that have been compared."""

    def __init__(self, save: str | os.PathLike[str] | None, tolerance: float | None, save_name: str = "save") -> None:
        if tolerance is not None and not (isinstance(tolerance, (int, float)) and tolerance >= 0):
            raise ValueError(f"tolerance is {tolerance!r}; it must be a number that is not negative, or None")
        self._save = None if save is None else Path(save).expanduser().absolute()
        if self._save and not self._save.parent.is_dir():
            raise ValueError(f"{save_name} is {str(save)!r}; it must be in a folder that exists")
        self._tolerance = tolerance
        self._numbers = itertools.count(1)  # next() is atomic
        self.calls = 0

    def __call__(self, op: Op[Any, Any, Any], plan: Plan, request: Any) -> Any:
        backend, kernel = plan
        if request.q.is_cuda and torch.cuda.is_current_stream_capturing():
            warnings.warn("verify cannot compare the calls in a CUDA graph; run the model eagerly", stacklevel=1)
            return kernel.forward(request)
        if op is APPEND:  # it is reported as part of the attention that follows it
            number, mismatch = self.calls + 1, first_saturated(request)
            if mismatch is None:
                return APPEND.reference.forward(request)  # which can be undone
        else:
            check_indices(request)
            result = kernel.forward(request)
            self.calls = number = next(self._numbers)
            compact = without_spare_pages(request) if isinstance(request, Request) else request
            copy, got = moved(compact, "cpu"), moved(result, "cpu")
            if (mismatch := first_mismatch(copy, got, reference(copy), self._tolerance)) is None:
                return result

        caller, device = _caller(), str(request.q.device)
        lines = [
            f"{op.title} call {number} failed verification",
            f"  at {mismatch}",
            f"  backend: {backend.name}, on {device} in {request.q.dtype}",
            f"  caller: {caller}",
        ]
        path = None if op is APPEND else self._save
        if path is not None:
            path = path / f"call-{os.getpid()}-{number}.safetensors" if path.is_dir() else path
            origin = {"backend": backend.name, "device": device, "caller": caller, "torch": torch.__version__}
            if failure := _store(path, op, copy, got, origin):
                lines.append(f"  it could not be saved to {path}: {failure}")
                path = None
            else:
                lines.append(f"  saved; run it again with: python -m flash_attn_compat replay {_quoted(path)}")
        error = VerificationError("\n".join(lines))
        error.call, error.caller, error.backend, error.path = number, caller, backend.name, path
        error.sequence, error.head, error.row = mismatch[:3]
        raise error


@contextmanager
def verify(save: str | os.PathLike[str] | None = None, *, tolerance: float | None = None) -> Iterator[Verifier]:
    """Compare each call of attention or the delta rule in the block, from any thread, with float64 on the CPU.

    The first call that disagrees, or whose output is not finite, raises VerificationError.

    save: a file, or a folder, to write that call to, for `python -m flash_attn_compat replay`.
    tolerance: the error allowed, as a fraction of the largest value in a row. By default it follows the dtype.
    """
    verifier = Verifier(save, tolerance)
    interceptors.append(verifier)
    try:
        yield verifier
    finally:
        interceptors.remove(verifier)


def from_environment() -> Verifier | None:
    switch = _switch()
    if switch not in (*_ON, *_OFF):
        raise ValueError(f"{SWITCH} is {os.environ[SWITCH]!r}; it must be one of {', '.join((*_ON, *_OFF))}")
    return Verifier(os.environ.get(SAVE) or None, None, SAVE) if switch in _ON else None


def _switch() -> str:
    """Asking to save a call is asking to verify."""
    return os.environ.get(SWITCH, "").strip().lower() or ("1" if os.environ.get(SAVE) else "0")


def _store(path: Path, op: Op[Any, Any, Any], request: Any, result: Any, origin: dict[str, str]) -> Exception | None:
    """Returns what went wrong, which must not hide the report."""
    from safetensors import SafetensorError

    from . import saved_call

    precision = "highest" if as_precise_as(request.q.dtype) == request.q.dtype else "medium"
    try:
        saved_call.save(path, saved_call.SavedCall(op, request, result, origin, precision))
    except (OSError, SafetensorError) as error:
        return error
    return None


def _quoted(path: Path) -> str:
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))


def _caller() -> str:
    """The nearest line outside this package and torch, and the nearest module that is running."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    outside = [frame for frame in frames if not frame.f_code.co_filename.startswith(_LIBRARIES)] or frames
    place = f"{outside[0].f_code.co_filename}:{outside[0].f_lineno} in {outside[0].f_code.co_name}"
    for frame in outside:
        if isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
            layer = getattr(module, "layer_idx", None)
            return f"{place} ({type(module).__name__}{'' if layer is None else f', layer {layer}'})"
    return place


@cache
def _process_verifier() -> Verifier | None:
    return from_environment()


def _verify_process(op: Op[Any, Any, Any], plan: Plan, request: Any) -> Any:
    verifier = _process_verifier()
    return verifier(op, plan, request) if verifier else plan.kernel.forward(request)


# A mistyped value raises at the first call and not here, so that the command line can report it plainly.
if _switch() not in _OFF:
    interceptors.insert(0, _verify_process)
