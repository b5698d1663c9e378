"""Our C++ vector kernels, in csrc/delta_rule."""

import torch
from torch import Tensor

from ..._core.attention.sequences import read_offsets
from ..._core.delta_rule.backend import FEATURES, Backend
from ..._core.delta_rule.request import Gradients, Request, Result
from . import extension


class Cpu(Backend):
    name = "cpu"
    devices = ("cpu",)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    features = frozenset(FEATURES)
    has_regimes = False
    verified = (
        "The baseline, AVX2 and AVX-512 builds ran natively against the float64 recurrence, "
        "and the Arm build under emulation."
    )

    def unavailable(self) -> str | None:
        return extension.load_error

    def forward(self, request: Request) -> Result:
        offsets = _offsets(request)
        out = _per_token(request.v, offsets)
        state = out.new_empty(request.state_shape, dtype=torch.float32) if request.output_final_state else None
        extension.kernels.delta_rule(extension.instruction_set(), torch.get_num_threads(), request, offsets, out, state)
        return Result(out, state)

    def backward(self, request: Request, dout: Tensor, dfinal_state: Tensor | None) -> Gradients:
        offsets = _offsets(request)
        dq, dk, dv = (_per_token(x, offsets) for x in (request.q, request.k, request.v))
        dg, dbeta = (_per_token(x, offsets, torch.float32) for x in (request.g, request.beta))
        dstate = None if request.initial_state is None else dg.new_empty(request.state_shape)
        gradients = Gradients(dq, dk, dv, dg, dbeta, dstate)
        extension.kernels.delta_rule_backward(
            extension.instruction_set(), torch.get_num_threads(), request, offsets, dout, dfinal_state, gradients
        )
        return gradients


def _offsets(request: Request) -> list[int]:
    return [] if request.cu_seqlens is None else read_offsets("cu_seqlens", request.cu_seqlens, request.seqlen)


def _per_token(like: Tensor, offsets: list[int], dtype: torch.dtype | None = None) -> Tensor:
    """For the kernel to fill. It passes over the padding after the last sequence, so that is set to zero here."""
    result = like.new_empty(like.shape, dtype=dtype)
    if offsets and offsets[-1] < result.shape[1]:
        result[:, offsets[-1] :] = 0
    return result


BACKEND = Cpu()
