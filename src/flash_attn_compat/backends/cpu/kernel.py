"""Calling the extension: allocating its results, and appending plain tokens to a cache."""

import numpy as np
import torch
from torch import Tensor

from ...core.attention.new_tokens import NewTokens
from ...core.attention.request import Facts, Gradients, Request, Result
from ...core.attention.sequences import INDEX_TENSORS, Sequences, sequences
from . import extension


class CpuKernel:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.out_like_q = facts.head_dim == facts.head_dim_v
        self.keeps_lse = facts.needs_lse or facts.needs_grad
        # Without index tensors, the facts settle the sequences. Large batches would fill the cache of plans.
        indexed = any(x is not None for x in (*INDEX_TENSORS(facts), facts.block_table))
        self.sequences = None if indexed or facts.batch > 16 else sequences(facts)
        self.has_fp8 = torch.float8_e4m3fn in (facts.k.dtype, facts.v.dtype)

    def forward(self, request: Request) -> Result:
        return self._forward(request, self.sequences or sequences(request))

    def forward_into(self, request: Request, out: Tensor) -> Result:
        memory = out.untyped_storage().data_ptr()
        read = (x.untyped_storage().data_ptr() for x in request if isinstance(x, Tensor))
        if out.requires_grad or not out.is_contiguous() or memory in read:
            return self.forward(request)
        torch.autograd.graph.increment_version(out)
        return self._forward(request, sequences(request), out)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in (request.q, request.k, request.v)]
        settings = extension.instruction_set(), torch.get_num_threads()
        extension.kernels.backward(*settings, request, sequences(request), out, lse, dout, *sums)
        return Gradients(*(x.to(request.q.dtype) for x in sums))

    def fuses(self, new: NewTokens) -> bool:
        """With `append_and_forward`, the core's AppendingKernel."""
        quantized = self.facts.k_scale is not None or self.facts.v_scale is not None
        return not quantized and new.rotary_cos is None and new.cu_seqlens_k_new is None

    def append_and_forward(self, request: Request, new: NewTokens, found: Sequences) -> Result:
        # The lengths are on the host already, and NumPy indexes a few numbers much sooner than PyTorch.
        rows, ends = np.array([[[s.k_row] for s in found], [[s.k_start + s.seqlen_k] for s in found]])
        slots = ends + np.arange(-new.k_new.shape[1], 0)
        if request.block_table is not None:
            columns, slots = np.divmod(slots, request.page_size)
            rows = request.block_table.numpy()[rows, columns]
        places = torch.from_numpy(rows), torch.from_numpy(slots)
        request.k.index_put_(places, new.k_new.detach())
        request.v.index_put_(places, new.v_new.detach())
        return self._forward(request, found)

    def _forward(self, request: Request, found: Sequences, out: Tensor | None = None) -> Result:
        q, lse = request.q, None
        if out is None and self.out_like_q:
            out = torch.empty_like(q, memory_format=torch.contiguous_format)  # in half the time of new_empty
        elif out is None:
            out = q.new_empty(request.out_shape)
        if self.keeps_lse:
            lse = q.new_full(request.lse_shape, -torch.inf, dtype=torch.float32)
        # The extension leaves padding as it finds it.
        if request.seqused_q is not None:
            out.zero_()
        elif request.cu_seqlens_q is not None and (used := found[-1].q_start + found[-1].seqlen_q) < q.shape[0]:
            out[used:] = 0
        if self.has_fp8:
            request = request._replace(k=_exportable(request.k), v=_exportable(request.v))
        extension.kernels.forward(extension.instruction_set(), torch.get_num_threads(), request, found, out, lse)
        return tuple.__new__(Result, (out, lse, None))


def _exportable(stored: Tensor) -> Tensor:
    """Older releases of PyTorch cannot pass fp8 through DLPack."""
    return stored.view(torch.uint8) if stored.dtype == torch.float8_e4m3fn else stored
