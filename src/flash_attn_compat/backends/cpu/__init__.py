"""Our C++ vector kernels. Their source is in csrc."""

import torch
from torch import Tensor

from ...core.backend import Backend
from ...core.features import FEATURES
from ...core.request import Gradients, Request, Result
from ...core.sequences import sequences
from . import extension
from .extension import instruction_set, instruction_sets, peak_gflops, read_bandwidth, use_instruction_set

__all__ = ["BACKEND", "instruction_set", "instruction_sets", "peak_gflops", "read_bandwidth", "use_instruction_set"]


class Cpu(Backend):
    name = "cpu"
    devices = ("cpu",)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    features = frozenset(FEATURES)
    reads_on_host = True
    verified = "The AVX2 and baseline builds ran natively against a float64 oracle."

    def unavailable(self) -> str | None:
        return extension.load_error

    def forward(self, request: Request) -> Result:
        return self._forward(request, request.q.new_empty(request.out_shape))

    def forward_into(self, request: Request, out: Tensor) -> Result:
        memory = out.untyped_storage().data_ptr()
        read = (x.untyped_storage().data_ptr() for x in request if isinstance(x, Tensor))
        if out.requires_grad or not out.is_contiguous() or memory in read:
            return self.forward(request)
        torch.autograd.graph.increment_version(out)
        return self._forward(request, out)

    def _forward(self, request: Request, out: Tensor) -> Result:
        q, found = request.q, sequences(request)
        lse = None
        if request.needs_lse or request.needs_grad:
            lse = q.new_full(request.lse_shape, -torch.inf, dtype=torch.float32)
        # The kernel leaves padding as it finds it.
        if request.seqused_q is not None:
            out.zero_()
        elif request.cu_seqlens_q is not None and (used := found[-1].q_start + found[-1].seqlen_q) < len(out):
            out[used:] = 0
        if request.k_scale is not None or request.v_scale is not None:
            request = request._replace(k=_exportable(request.k), v=_exportable(request.v))
        extension.kernels.forward(instruction_set(), torch.get_num_threads(), request, found, out, lse)
        return Result(out, lse)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in (request.q, request.k, request.v)]
        threads = torch.get_num_threads()
        extension.kernels.backward(instruction_set(), threads, request, sequences(request), out, lse, dout, *sums)
        return Gradients(*(x.to(request.q.dtype) for x in sums))


def _exportable(stored: Tensor) -> Tensor:
    """Older releases of PyTorch cannot pass fp8 through DLPack."""
    return stored.view(torch.uint8) if stored.dtype == torch.float8_e4m3fn else stored


BACKEND = Cpu()
