"""Block-sparse attention on NVIDIA GPUs, with our own TileLang kernels."""

import math
from collections.abc import Callable, Hashable

import torch

from ..._core.attention.backend import Backend, Kernel
from ..._core.attention.request import AnyCall, Facts
from . import toolchain
from .launch import Launcher, block_rows
from .schedule import MOST_TOKENS, choice_of, grain_of
from .table_kernels import Table
from .tiles import HEAD_DIMS, Tile, choose, kernels_for

_FINEST = 16  # below this grain, most of every tile would be padding
_MOST_ROWS = 2**30  # the tables and the grid are 32-bit


class TileLang(Backend):
    name = "tilelang"
    devices: tuple[str, ...] = ("cuda",)
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)
    features = frozenset({
        "block_indices", "block_mask", "varlen", "causal", "window", "gqa", "head_dim_v", "softcap", "alibi", "sinks",
        "lse", "backward", "deterministic", "seqused_q", "seqused_k", "leftpad", "batch_idx", "paged",
    })  # fmt: skip
    verified = (
        "The kernels' source ran on the CPU against a float64 oracle, and compiled for sm_80 and sm_90a. "
        "They have not run on a GPU."
    )

    def unavailable(self) -> str | None:
        return toolchain.missing()

    def declines(self, facts: Facts) -> list[str]:
        if facts.mask.block_indices is None and facts.mask.block_mask is None:
            return ["it serves only calls with block_indices or block_mask"]
        reasons = super().declines(facts) + _shape_limits(facts)
        if torch.version.hip:
            return [*reasons, "ROCm is not supported"]
        if (gpu := self.gpu(facts.q.device)).major < 8:
            reasons.append(f"it needs compute capability 8.0, and the GPU has {gpu.major}.{gpu.minor}")
        return reasons

    def regime(self, request: AnyCall) -> Hashable:
        return choice_of(request) is not None and (block_rows(request), *_shape_limits(request))

    def kernel(self, facts: Facts) -> Kernel:
        gpu = self.gpu(facts.q.device)
        head_dim = min(size for size in HEAD_DIMS if size >= max(facts.head_dim, facts.head_dim_v))
        sizes = head_dim, block_rows(facts), grain_of(facts).block_k, gpu.shared_bytes
        tiles = {kernel: choose(kernel, *sizes) for kernel in kernels_for(head_dim)}
        return Launcher(tiles, lambda tile: self.build(tile, facts.q.dtype, gpu))

    def gpu(self, device: torch.device) -> toolchain.Gpu:
        return toolchain.Gpu(*torch.cuda.get_device_capability(device))

    def build(self, tile: Tile | Table, dtype: torch.dtype, gpu: toolchain.Gpu) -> Callable[..., None]:
        return toolchain.build(tile, dtype, gpu)


def _shape_limits(facts: AnyCall) -> list[str]:
    reasons = []
    choice = choice_of(facts)
    if (head_dim := max(facts.head_dim, facts.head_dim_v)) > HEAD_DIMS[-1]:
        reasons.append(f"the head size is {head_dim}, and at most {HEAD_DIMS[-1]} is supported")
    if grain_of(facts).block_k < min(facts.mask.block_k, _FINEST):
        reasons.append(
            f"blocks of {facts.mask.block_k} keys do not line up with pages of {facts.page_size}; "
            f"use multiples of {_FINEST} for both"
        )
    if facts.page_size and facts.layout.cache_leftpad is not None:
        reasons.append("cache_leftpad is not supported together with block_table")
    if 0 in choice.shape[-2:] and facts.seqlen_q and facts.seqlen_k:
        reasons.append("there are no blocks to choose from")
    if max(facts.seqlen_q, facts.seqlen_k, facts.mask.block_q, facts.mask.block_k) > MOST_TOKENS:
        reasons.append(f"sequences and blocks of more than {MOST_TOKENS} tokens are not supported")
    if math.prod(choice.shape) * (facts.mask.block_k // grain_of(facts).block_k) >= _MOST_ROWS:
        reasons.append(f"there must be fewer than {_MOST_ROWS} blocks to choose from")
    if max(math.prod(facts.q.shape[:-1]), math.prod(facts.k.shape[:-1]), facts.capacity) >= _MOST_ROWS:
        reasons.append(f"tokens times heads must be fewer than {_MOST_ROWS}")
    return reasons


BACKEND = TileLang()
