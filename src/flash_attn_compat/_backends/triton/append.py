"""The append as one Triton kernel, before the attention of any backend."""

import torch

from ..._core.append.backend import Backend
from ..._core.attention.request import Facts
from . import toolchain


class Triton(Backend):
    name = "triton"
    devices: tuple[str, ...] = ("cuda", "xpu")
    dtypes = (torch.float16, torch.bfloat16, torch.float32)

    def unavailable(self) -> str | None:
        return toolchain.missing()

    def declines(self, facts: Facts) -> list[str]:
        return toolchain.declines(facts)

    def kernel(self, facts: Facts) -> object:
        from .launch import Appender  # imports Triton

        return Appender(facts.q.device)


BACKEND = Triton()
