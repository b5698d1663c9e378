"""Every kind of attention, on any GPU that Triton serves."""

import math

import torch

from ..._core.attention.backend import Backend, Kernel
from ..._core.attention.features import FEATURES
from ..._core.attention.request import AnyCall, Facts
from ..._core.dispatch.first_use import on_untried_gpus
from . import tiles, toolchain

# Rows and programs are counted in 32 bits. Addresses have 64.
_MAX_ROWS = 2**30
_MAX_SEQUENCE_HEADS = 2**22
_MAX_FLAGS = 2**31  # of a byte each


class Triton(Backend):
    name = "triton"
    devices: tuple[str, ...] = ("cuda", "xpu")
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    features = frozenset(FEATURES)
    verified = (
        "The kernels' source ran in Triton's interpreter against a float64 oracle, and compiled for NVIDIA and AMD "
        "GPUs. They have not run on a GPU, or been compiled for Intel's."
    )
    unproven = on_untried_gpus

    def unavailable(self) -> str | None:
        return toolchain.missing()

    def declines(self, facts: Facts) -> list[str]:
        reasons = toolchain.declines(facts)
        if tiles.width(facts) > tiles.WIDTHS[-1]:
            head_dim, limit = max(facts.head_dim, facts.head_dim_v), tiles.WIDTHS[-1] // facts.q.dtype.itemsize
            reasons.append(f"the head size is {head_dim}, and at most {limit} is supported in {facts.q.dtype}")
        return [*reasons, *self.regime(facts)]

    def regime(self, request: AnyCall) -> tuple[str, ...]:
        """The limits on its size that a call exceeds."""
        reasons, indices = [], request.mask.block_indices
        if math.prod(request.q.shape[:-1]) >= _MAX_ROWS:
            reasons.append(f"queries times heads must be fewer than {_MAX_ROWS}")
        if request.batch * request.heads_k >= _MAX_SEQUENCE_HEADS:
            reasons.append(f"sequences times key heads must be fewer than {_MAX_SEQUENCE_HEADS}")
        if indices is not None and math.prod(indices.shape[:-1]) * request.seqlen_k > _MAX_FLAGS * request.mask.block_k:
            reasons.append(f"block_indices would need more than {_MAX_FLAGS} flags, one for each query and key block")
        return tuple(reasons)

    def kernel(self, facts: Facts) -> Kernel:
        from .launch import Launcher  # imports Triton

        return Launcher(facts.q.device)


BACKEND = Triton()
