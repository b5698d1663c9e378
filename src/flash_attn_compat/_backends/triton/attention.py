"""Dense, ragged and cached attention on any GPU that Triton serves."""

import math

import torch

from ..._core.attention.backend import Backend, Kernel
from ..._core.attention.features import FEATURES
from ..._core.attention.request import Facts
from ..._core.dispatch.first_use import on_untried_gpus
from . import tiles, toolchain

# Rows and programs are counted in 32 bits. Addresses have 64.
_MAX_ROWS = 2**30
_MAX_SEQUENCE_HEADS = 2**22


class Triton(Backend):
    name = "triton"
    devices: tuple[str, ...] = ("cuda", "xpu")
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    features = frozenset(FEATURES) - {
        "block_indices", "block_mask", "attn_mask", "attn_bias", "bias_grad", "key_ranges", "tree_mask",
    }  # fmt: skip
    verified = (
        "The kernels' source ran in Triton's interpreter against a float64 oracle, and compiled for NVIDIA and AMD "
        "GPUs. They have not run on a GPU, or been compiled for Intel's."
    )
    unproven = on_untried_gpus

    def unavailable(self) -> str | None:
        return toolchain.missing()

    def declines(self, facts: Facts) -> list[str]:
        reasons = super().declines(facts)
        if not (gpu := toolchain.gpu(facts.q.device)).is_supported:
            reasons.append(f"it needs NVIDIA's sm_80, AMD's gfx90a or gfx1100, or newer, and the GPU is {gpu.arch}")
        if tiles.width(facts) > tiles.WIDTHS[-1]:
            head_dim, limit = max(facts.head_dim, facts.head_dim_v), tiles.WIDTHS[-1] // facts.q.dtype.itemsize
            reasons.append(f"the head size is {head_dim}, and at most {limit} is supported in {facts.q.dtype}")
        if math.prod(facts.q.shape[:-1]) >= _MAX_ROWS:
            reasons.append(f"queries times heads must be fewer than {_MAX_ROWS}")
        if facts.batch * facts.heads_k >= _MAX_SEQUENCE_HEADS:
            reasons.append(f"sequences times key heads must be fewer than {_MAX_SEQUENCE_HEADS}")
        return reasons

    def kernel(self, facts: Facts) -> Kernel:
        from .launch import Launcher  # imports Triton

        return Launcher(toolchain.gpu(facts.q.device))


BACKEND = Triton()
