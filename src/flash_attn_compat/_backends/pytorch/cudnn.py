"""cuDNN, which SDPA prefers on Hopper and Blackwell. It is fast, but takes up to a second to plan each new shape."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..._core.attention.request import Facts, Request
from ..._core.dispatch.cache import Cache
from ..common import sdpa
from .operands import Method, Operands, Outputs
from .operators import Cudnn
from .pieces import Whole

PAYS_OFF = 1e15  # FLOPs of forward passes in one shape. They take several times as long as making a plan


def method(usual: Method | None, operands: Operands) -> Method:
    """A program that allows SDPA no other fused kernel has asked for cuDNN."""
    cudnn = Whole(Cudnn(), operands._replace(width=0))
    return cudnn if usual is None or not any(sdpa.settings()[1:]) else WhenRepeated(usual, cudnn)


@dataclass(frozen=True)
class WhenRepeated(Method):
    """Each pass moves to cuDNN once a shape has cost enough. They need not agree, since both work from the LSE."""

    usual: Method
    cudnn: Method
    work: Cache[float] = field(default_factory=Cache)  # by pass and shape. It is infinite once there is a plan
    takes_groups = True

    @property
    def title(self) -> str:
        return f"{self.usual.title}, then cuDNN"

    def is_direct(self, facts: Facts) -> bool:
        return self.usual.is_direct(facts)

    def forward(self, request: Request) -> Outputs:
        return self._choose("forward", request).forward(request)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        return self._choose("backward", request).backward(request, out, lse, dout)

    def _choose(self, name: str, request: Request) -> Method:
        q, k, v = request[:3]
        key = name, q.shape, k.shape, q.stride(), k.stride(), v.stride()
        done = self.work.get(key, 0)
        if not (q.is_cuda and torch.cuda.is_current_stream_capturing()):  # a capture must not make a plan
            done = self.work.keep(key, math.inf if done >= PAYS_OFF else done + 4 * q.numel() * request.seqlen_k)
        return self.cudnn if done == math.inf else self.usual
