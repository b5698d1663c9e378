"""What a call costs on its way to flash-attn, measured on the CPU with a kernel that does nothing."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from packaging.version import Version

from .. import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, use_backend
from ..backends import flash
from ..backends.flash import packages
from ..core.plans import forget_plans
from ..core.router import ENVIRONMENT_VARIABLE


def overhead_microseconds(rounds: int = 41, calls: int = 200) -> dict[str, float]:
    """Microseconds that a dense, a varlen and a decode call take beyond calling FA2's function directly."""
    q, kv = torch.zeros(2, 16, 8, 64, dtype=torch.half), torch.zeros(2, 16, 2, 64, dtype=torch.half)
    packed_q, packed_kv, step = q.flatten(0, 1), kv.flatten(0, 1), q[:, :1].contiguous()
    offsets, lengths = torch.tensor([0, 16, 32], dtype=torch.int32), torch.tensor([9, 16], dtype=torch.int32)
    forms: dict[str, tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = {
        "dense": (flash_attn_func, (q, kv, kv), {}),
        "varlen": (flash_attn_varlen_func, (packed_q, packed_kv, packed_kv, offsets, offsets, 16, 16), {}),
        "decode": (flash_attn_with_kvcache, (step, kv, kv), {"cache_seqlens": lengths}),
    }

    def kernel(q: torch.Tensor, *args: Any, **options: Any) -> tuple[Any, ...]:
        return q, None, None, None

    def seconds(fn: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> float:
        start = time.thread_time()
        for _ in range(calls):
            fn(*args, causal=True, **options)
        return (time.thread_time() - start) / calls

    with _as_fa2(kernel):
        return {
            name: 1e6 * statistics.median(seconds(fn, args, more) - seconds(kernel, args, more) for _ in range(rounds))
            for name, (fn, args, more) in forms.items()
        }


@contextmanager
def _as_fa2(kernel: Callable[..., Any]) -> Iterator[None]:
    """Route unpinned CPU calls to `kernel`, as though it were FA2 2.8 on an A100."""
    roles = ("forward", "backward", "varlen_forward", "varlen_backward", "kvcache")
    parameters = dict.fromkeys(roles, frozenset({"zero_tensors"}))
    package = packages.Package(Version("2.8.3"), dict.fromkeys(roles, kernel), parameters)
    with (
        mock.patch.object(flash.BACKEND, "devices", ("cpu",)),
        mock.patch.object(flash.FA2, "load", lambda: package),
        mock.patch.object(packages, "gpu_of", lambda device: packages.Gpu(80)),
        mock.patch.dict(os.environ),
        use_backend(None),
    ):
        os.environ.pop(ENVIRONMENT_VARIABLE, None)
        flash.forget_packages()
        forget_plans()
        try:
            yield
        finally:
            flash.forget_packages()
            forget_plans()
