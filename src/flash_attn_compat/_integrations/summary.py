"""`--summary`: the forward passes that each backend served, printed at exit."""

import atexit
import os
import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from .after_import import after_import

_MARK = "_FLASH_ATTN_COMPAT_SERVED"  # names a file by which children tell the first process that they had calls
_calls: Counter[str] = Counter()


@cache
def start() -> None:
    after_import("flash_attn_compat._core.dispatch.op", _count_calls)
    atexit.register(_report)
    if _MARK not in os.environ:
        import tempfile  # every Python under `run` imports this module

        os.environ[_MARK] = os.path.join(tempfile.gettempdir(), f"flash_attn_compat-{os.urandom(8).hex()}")
        atexit.register(_report_none, Path(os.environ[_MARK]), os.getpid())


def _count_calls(dispatch: ModuleType) -> None:
    def count(op: Any, plan: Any, request: Any) -> Any:
        if not _calls:
            with suppress(KeyError, OSError):
                Path(os.environ[_MARK]).touch()
        _calls[f"{op.title} on {plan.backend.name} ({request.q.device}, {request.q.dtype})"] += 1
        verifiers = dispatch.interceptors[: dispatch.interceptors.index(count)]
        return verifiers[-1](op, plan, request) if verifiers else plan.kernel.forward(request)

    dispatch.interceptors.append(count)


def _report() -> None:
    for what, count in _calls.most_common():
        print(f"flash_attn_compat: {count:,} call{'s' * (count > 1)} of {what.replace('torch.', '')}", file=sys.stderr)


def _report_none(mark: Path, first: int) -> None:
    if os.getpid() == first:
        if not (_calls or mark.exists()):
            print("flash_attn_compat: no calls reached our backends.", file=sys.stderr)
        mark.unlink(missing_ok=True)
