"""`--summary`: the forward passes that each backend served, printed at exit."""

import atexit
import sys
from collections import Counter
from functools import cache
from types import ModuleType
from typing import Any

from .after_import import after_import

_calls: Counter[str] = Counter()


@cache
def start() -> None:
    after_import("flash_attn_compat._core.dispatch.op", _count_calls)
    atexit.register(_report)


def _count_calls(dispatch: ModuleType) -> None:
    def count(op: Any, plan: Any, request: Any) -> Any:
        _calls[f"{op.title} on {plan.backend.name} ({request.q.device}, {request.q.dtype})"] += 1
        verifiers = dispatch.interceptors[: dispatch.interceptors.index(count)]
        return verifiers[-1](op, plan, request) if verifiers else plan.kernel.forward(request)

    dispatch.interceptors.append(count)


def _report() -> None:
    from multiprocessing import parent_process

    for what, count in _calls.most_common():
        print(f"flash_attn_compat: {count:,} call{'s' * (count > 1)} of {what.replace('torch.', '')}", file=sys.stderr)
    if not _calls and parent_process() is None:
        print("flash_attn_compat: no calls reached our backends in this process.", file=sys.stderr)
