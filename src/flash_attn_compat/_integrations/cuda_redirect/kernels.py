"""A program's choice among CUDA's kernels, and the kernels that it brings."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.attention

from .callers import Function, for_program, nothing, on_import, wrap
from .gpu import GPU, converting
from .private import fall_back


def patch() -> None:
    for name in "preferred_linalg_library", "preferred_blas_library", "enable_math_sdp":
        for_program(torch.backends.cuda, name, nothing)
    wrap(torch.nn.attention, "sdpa_kernel", converting(_with_math, "backends", 0))
    # An operator that the program defines for CUDA, usually around a Triton kernel, serves the real device.
    operator = torch.library.CustomOpDef
    for_program(torch.library, "custom_op", converting(_kinds, "device_types")(torch.library.custom_op))
    for_program(operator, "register_kernel", converting(_kinds, "device_types", 1)(operator.register_kernel))
    wrap(torch.library.Library, "impl", _with_a_fallback)
    # The profiler refuses to start with nothing to record.
    wrap(torch.profiler.profile, "__init__", converting(_activities, "activities"))
    for_program(torch.autograd.profiler, "emit_nvtx", lambda *args, **kwargs: nullcontext())
    # transformers fetches the Hub's compiled kernels for the device that it is shown.
    on_import("kernels", lambda kernels: wrap(kernels, "kernelize", converting(GPU.kind, "device")))


def _kinds(device_types: Any) -> Any:
    return GPU.kind(device_types) if isinstance(device_types, str | None) else list({*map(GPU.kind, device_types)})


def _with_a_fallback(real: Function) -> Function:
    """An operator's CUDA kernel serves the real device too, unless that gets a kernel of its own."""

    def impl(library: Any, op_name: Any, fn: Function, dispatch_key: str = "", **options: Any) -> None:
        real(library, op_name, fn, dispatch_key, **options)
        if (dispatch_key or library.dispatch_key) == "CUDA" and library.ns != "aten" and not options.get("with_keyset"):
            fall_back(library, op_name, fn)

    return impl


def _activities(activities: Any) -> Any:
    kinds = torch.profiler.ProfilerActivity
    return activities and list({kinds.CPU if kind == kinds.CUDA else kind for kind in activities})


def _with_math(backends: Any) -> list[Any]:
    """A choice among CUDA's attention kernels may leave this device with none."""
    listed = backends if isinstance(backends, list | tuple) else [backends]
    return list(dict.fromkeys([*listed, torch.nn.attention.SDPBackend.MATH]))
