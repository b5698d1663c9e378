"""The tilelang backend with its kernels built for TileLang's C target. Everything else is the code that ships.

One thread runs each tile in order, so this shows indexing, masks and arithmetic, and cannot show races or layouts.
"""

from functools import cache

import tilelang
import tilelang.language
import torch

from flash_attn_compat._backends.tilelang.attention import TileLang, toolchain

FROM_LIBM = {"abs": "fabsf", "tanh": "tanhf", "log2": "log2f"}  # the C target does not translate these


class Language:
    """TileLang, with one kind of memory, no parallel loops and nothing to wait for."""

    def __getattr__(self, name):
        if name in ("ptx_commit_group", "ptx_wait_group", "sync_threads"):
            return lambda *args: 0
        if name in FROM_LIBM:
            return lambda x: tilelang.language.call_pure_extern("float32", FROM_LIBM[name], x)
        return getattr(tilelang.language, "alloc_local" if name in ("alloc_shared", "alloc_fragment") else name)

    def Parallel(self, *extents, **hints):
        return tilelang.language.grid(*extents)

    def gemm(self, a, b, c, **options):
        """The C target multiplies only matrices, and `b` is one of a pair of buffers. Its fp16 is slow software."""
        left = tilelang.language.alloc_local(tuple(a.shape), "float32")
        right = tilelang.language.alloc_local(tuple(b.buffer.shape)[1:], "float32")
        tilelang.language.evaluate(tilelang.language.copy(a, left))
        tilelang.language.evaluate(tilelang.language.copy(b, right))
        return tilelang.language.gemm(left, right, c, **options)


@cache
def build(tile, dtype):
    return tilelang.compile(
        toolchain.program(Language(), tile, dtype),
        target="c",
        target_host="c",
        execution_backend="cython",
        compile_flags=["-O2"],
        # The prover only simplifies here, and would take two thirds of the time.
        pass_configs={**toolchain.PASSES, "tirx.disable_vectorize": True, "arith.z3_rlimit": 1},
    )


class OnCpu(TileLang):
    devices = ("cpu",)
    dtypes = (torch.float16, torch.float32)  # the C target has no bf16

    def gpu(self, device):
        return toolchain.Gpu(9, 0)

    def build(self, tile, dtype, gpu):
        return build(tile, dtype)
