"""Loading the C++ extension, and choosing among its instruction sets."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch

from ..._core.dispatch import shortcuts
from . import thread_pool

ENVIRONMENT_VARIABLE = "FLASH_ATTN_COMPAT_ISA"
SIGNIFICANT_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24}

kernels: Any = None
load_error: str | None = None
try:
    kernels = import_module("._kernels", __package__)
except ImportError as error:
    _first = "" if sys.platform == "win32" else "install GCC or Clang, then "  # pip fetches a compiler on Windows
    load_error = f"its C++ extension is missing ({error}); {_first}reinstall flash_attn_compat with `pip install -v`"
else:
    thread_pool.choose(kernels)
    shortcuts.describe, shortcuts.may_be_set = kernels.describe, kernels.is_set

_chosen = ""


def instruction_sets() -> list[str]:
    """Those that this processor can run, the best first. Empty without the extension."""
    return list(_proven(kernels)) if kernels else []


def instruction_set() -> str:
    """The one in use: the best, unless the environment or use_instruction_set names another."""
    global _chosen
    if not _chosen:
        name = os.environ.get(ENVIRONMENT_VARIABLE, "").strip().lower()
        _chosen = _valid(ENVIRONMENT_VARIABLE, name) if name else next(iter(instruction_sets()), "")
    return _chosen


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """For tests and benchmarks. It holds for all threads."""
    global _chosen
    before, _chosen = _chosen, _valid("the instruction set", name)
    try:
        yield
    finally:
        _chosen = before


def shares_thread_pool() -> bool:
    """Whether the kernels run on PyTorch's threads, and not on a pool of their own."""
    return kernels.shares_pool()


def peak_gflops(dtype: torch.dtype) -> float:
    """The rate of the fastest instruction that could serve `dtype`, measured now on every thread."""
    return kernels.peak_gflops(instruction_set(), torch.get_num_threads(), SIGNIFICANT_BITS[dtype])


def read_bandwidth() -> float:
    """In GB/s, measured now by summing 512 MiB, shared among the threads."""
    return kernels.read_bandwidth(instruction_set(), torch.get_num_threads())


@cache
def _proven(module: Any) -> tuple[str, ...]:
    """The AMX build has run only under emulation, so it must first agree with the vector build on one small call."""
    names: list[str] = module.instruction_sets()
    if "amx" in names and not module.builds_agree("amx", "avx512_vnni"):
        warnings.warn("flash_attn_compat's AMX kernel failed its self-check, and will not be used", stacklevel=1)
        return tuple(name for name in names if name != "amx")
    return tuple(names)


def _valid(source: str, name: str) -> str:
    if name not in instruction_sets():
        raise ValueError(f"{source} is {name!r}; on this machine it must be one of {', '.join(instruction_sets())}")
    return name
