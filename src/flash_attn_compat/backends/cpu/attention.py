"""Attention on the extension: allocating its results, and calling it."""

import torch
from torch import Tensor

from ...core.attention.backend import Backend
from ...core.attention.features import FEATURES
from ...core.attention.request import Gradients, Request, Result
from ...core.attention.sequences import sequences
from . import extension


class Cpu(Backend):
    name = "cpu"
    devices = ("cpu",)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    features = frozenset(FEATURES)
    reads_on_host = True
    verified = "The four x86 builds ran natively against a float64 oracle, and the Arm build under emulation."

    def unavailable(self) -> str | None:
        return extension.load_error

    def forward(self, request: Request) -> Result:
        q, found = request.q, sequences(request)
        out, lse = q.new_empty(request.out_shape), None
        if request.needs_lse or request.needs_grad:
            lse = q.new_full(request.lse_shape, -torch.inf, dtype=torch.float32)
        # The extension leaves padding as it finds it.
        if request.seqused_q is not None:
            out.zero_()
        elif request.cu_seqlens_q is not None and (used := found[-1].q_start + found[-1].seqlen_q) < q.shape[0]:
            out[used:] = 0
        if request.k_scale is not None or request.v_scale is not None:
            request = request._replace(k=_exportable(request.k), v=_exportable(request.v))
        extension.kernels.forward(extension.instruction_set(), torch.get_num_threads(), request, found, out, lse)
        return Result(out, lse)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in (request.q, request.k, request.v)]
        settings = extension.instruction_set(), torch.get_num_threads()
        extension.kernels.backward(*settings, request, sequences(request), out, lse, dout, *sums)
        return Gradients(*(x.to(request.q.dtype) for x in sums))


def _exportable(stored: Tensor) -> Tensor:
    """Older releases of PyTorch cannot pass fp8 through DLPack."""
    return stored.view(torch.uint8) if stored.dtype == torch.float8_e4m3fn else stored


BACKEND = Cpu()
