"""Whether Triton can run here, and what it needs to know of the GPU."""

import warnings
from collections.abc import Hashable
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch
from packaging.version import Version

from ..._core.attention.features import features_of
from ..._core.attention.request import AnyCall

OLDEST = Version("3.6")
_AMD_WITH_MATRIX_CORES = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
failures: dict[Hashable, str] = {}  # why a kind of call has no kernel


class Gpu(NamedTuple):
    arch: str  # sm_90, gfx942 or xpu
    processors: int  # multiprocessors, compute units or Xe cores

    @property
    def capability(self) -> int:
        """NVIDIA's, as 90 for 9.0. It is 0 on other GPUs."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def is_supported(self) -> bool:
        return self.capability >= 80 or self.arch.startswith((*_AMD_WITH_MATRIX_CORES, "xpu"))


@cache
def gpu(device: torch.device) -> Gpu:
    properties = torch.get_device_module(device).get_device_properties(device)
    if device.type == "xpu":
        return Gpu("xpu", properties.gpu_subslice_count)
    arch = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return Gpu(arch, properties.multi_processor_count)


@cache
def missing() -> str | None:
    try:
        triton = import_module("triton")
        if Version(triton.__version__).release < OLDEST.release:
            return f"it needs Triton {OLDEST}, and {triton.__version__} is installed"
        triton.runtime.driver.active.get_current_target()
    except ModuleNotFoundError as error:
        return f"it needs Triton ({error}): pip install triton, or triton-windows on Windows"
    except Exception as error:  # the driver builds a C module, which fails in many ways
        return f"Triton cannot start ({error}); it needs a GPU, a C compiler and Python's headers"
    return None


def declines(call: AnyCall) -> list[str]:
    if not (found := gpu(call.q.device)).is_supported:
        return [f"it needs NVIDIA's sm_80, AMD's gfx90a or gfx1100, or newer, and the GPU is {found.arch}"]
    return [failure] if (failure := failures.get(_kind(call))) else []


def record_failure(call: AnyCall, reason: str) -> None:
    """Calls of this kind are declined from now on."""
    if reason not in failures.values():
        warnings.warn(f"flash_attn_compat will use another backend: {reason}", RuntimeWarning, stacklevel=2)
    failures[_kind(call)] = reason


def _kind(call: AnyCall) -> Hashable:
    return call.q.device, call.q.dtype, call.head_dim, call.head_dim_v, *features_of(call)
