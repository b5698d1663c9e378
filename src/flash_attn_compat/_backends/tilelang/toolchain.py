"""TileLang itself: whether it is there, and building a kernel with it."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from .key_kernel import key_kernel
from .query_kernels import query_kernel
from .table_kernels import Table, table_kernel
from .tiles import Tile

_OLDEST = Version("0.1.16")
PASSES = {
    # The kernels do their own double buffering, barriers and bounds checks. TileLang cannot tell the two buffers
    # apart, and would put a barrier before every copy.
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_warp_specialized": True,
    "tl.disable_safe_memory_legalize": True,
}
# Makes exp2 one instruction. Fast math would too, but it also costs softcap's tanh half its digits.
NVCC_FLAGS = ["--ftz=true"]
# The most that one thread block may ask for, in KiB. The other architectures from 8.0 on allow 99.
_SHARED_MEMORY = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}


class Gpu(NamedTuple):
    major: int
    minor: int

    @property
    def arch(self) -> str:
        return f"sm_{self.major}{self.minor}{'a' if self.major >= 9 else ''}"

    @property
    def shared_bytes(self) -> int:
        return _SHARED_MEMORY.get(self, 99) * 1024


@cache
def missing() -> str | None:
    try:
        tilelang = import_module("tilelang")
    except (ImportError, OSError) as error:
        return f"block-sparse calls need TileLang ({error}): pip install tilelang"
    if Version(tilelang.__version__).release < _OLDEST.release:
        return f"TileLang {tilelang.__version__} is too old; {_OLDEST} or later is needed"
    try:
        tilelang.contrib.nvcc.find_cuda_path()
    except RuntimeError:
        return "TileLang finds no nvcc; install the CUDA toolkit, or point CUDA_HOME at it"
    return None


def program(language: Any, tile: Tile | Table, dtype: torch.dtype) -> Any:
    if isinstance(tile, Table):
        return table_kernel(language, tile)
    return (query_kernel if tile.walks_keys else key_kernel)(language, tile, str(dtype).removeprefix("torch."))


@cache
def build(tile: Tile | Table, dtype: torch.dtype, gpu: Gpu) -> Callable[..., None]:
    """TileLang keeps what it builds on disk, so only the first process waits."""
    import tilelang
    import tilelang.language

    kernel: Callable[..., None] = tilelang.compile(
        program(tilelang.language, tile, dtype),
        target={"kind": "cuda", "arch": gpu.arch},
        pass_configs=PASSES,
        compile_flags=NVCC_FLAGS,
    )
    return kernel
