"""Finding PyTorch's thread pool, so that the kernels can run on it."""

import ctypes
import os
import sys
from typing import Any

from ..._core.dispatch.torch_private import library_path

ENVIRONMENT_VARIABLE = "FLASH_ATTN_COMPAT_THREAD_POOL"


def choose(kernels: Any) -> None:
    """The kernels keep to a pool of their own if the user asks for that, or if PyTorch offers no way into its pool."""
    choice = os.environ.get(ENVIRONMENT_VARIABLE, "").strip().lower() or "pytorch"
    if choice not in ("pytorch", "own"):
        raise ValueError(f"{ENVIRONMENT_VARIABLE} is {choice!r}; it must be 'pytorch' or 'own'")
    if choice == "pytorch":
        # The first belongs to PyTorch's stable C interface from 2.10 on. The second is its OpenMP runtime's.
        kernels.share_pool(address_of("torch_parallel_for"), address_of("GOMP_parallel"))


def address_of(function: str) -> int:
    """In the libraries that PyTorch has loaded, or 0. Unix searches a library's dependencies too; Windows does not."""
    library = "torch_cpu.dll" if sys.platform == "win32" else library_path
    found = getattr(ctypes.CDLL(library), function, None) if library else None
    return 0 if found is None else ctypes.cast(found, ctypes.c_void_p).value or 0
