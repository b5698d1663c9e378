"""The build of FlashAttention-2 inside PyTorch. Its masks are bottom-right, and it takes a whole call at once."""

from typing import Any

import torch
from torch import Tensor

from ...core.attention.backend import Kernel
from ...core.attention.request import AnyCall, Facts, Gradients, Request, Result
from ...core.attention.sequences import padding_of
from .operands import Operands
from .operators import aten
from .packing import can_gather, is_dense, is_packed, pack, packed_lse, unpack

_FORWARD, _BACKWARD = aten._flash_attention_forward.default, aten._flash_attention_backward.default
_ARGUMENTS = {argument.name for operator in (_FORWARD, _BACKWARD) for argument in operator._schema.arguments}
_INTO = "_flash_attention_forward_no_dropout_inplace"
_FORWARD_INTO: Any = getattr(aten, _INTO).default if hasattr(aten, _INTO) else None  # torch 2.11 lacks it
_PAGE_MULTIPLE = 256
_LARGE_SHARED_MEMORY = ((8, 0), (9, 0), (10, 0))


def serves(facts: Facts, operands: Operands, capability: tuple[int, int]) -> bool:
    widest = 192 if facts.needs_grad and capability not in _LARGE_SHARED_MEMORY else 256
    return (
        "rng_state" in _ARGUMENTS  # torch 2.7 and later
        and capability >= (8, 0)
        and operands.dtype.itemsize == 2
        and operands.width <= widest
        and not (facts.needs_grad and facts.deterministic)
        and (_follows_pages(facts) or can_gather(facts))
    )


class Flash(Kernel):
    def __init__(self, facts: Facts, operands: Operands) -> None:
        self.operands, self.keep_pages = operands, _follows_pages(facts)
        # The operator takes the number of keys for an unbounded side of a window. With more queries than keys that
        # is too few, and only a packed call can claim more.
        self.dense = is_dense(facts) and not (_windowed(facts) and facts.seqlen_q > facts.seqlen_k)
        self.spare_rows = facts.k.shape[0] > facts.batch
        bounds = (facts.q.shape[1], facts.k.shape[1]) if self.dense else _bounds(facts)
        self.arguments = *bounds, facts.dropout_p, facts.window_right == 0
        left, right = facts.window_left, facts.window_right or -1
        self.options: dict[str, Any] = {"scale": operands.scale, "window_size_left": left, "window_size_right": right}
        # The operator leaves the rows past the last offset unwritten. Zeros to write into cost less than masking them.
        self.brings_out = _FORWARD_INTO is not None and facts.cu_seqlens_q is not None and not facts.dropout_p
        self.packed_already = is_packed(facts)

    def forward(self, request: Request) -> Result:
        operands = self.operands
        if self.dense:
            q, k, v = request.q, request.k, request.v
            if self.spare_rows:
                k, v = k[: len(q)], v[: len(q)]
            q, k, v = operands.inputs(q, k, v)
            out, lse, state = _FORWARD(q, k, v, None, None, *self.arguments, False, **self.options)[:3]
        else:
            out, lse, state = self._packed(request)
        lse = lse.masked_fill_(lse == torch.inf, -torch.inf) if operands.keeps_lse else None
        return operands.result(request, out, lse, state.view(torch.int64) if request.dropout_p else None)

    def _packed(self, request: Any) -> tuple[Tensor, Any, Any]:
        operands, options, state = self.operands, self.options, None
        if self.packed_already:
            q, k, v = operands.inputs(request.q, request.k, request.v)
            cu_seqlens_q, starts_k = request.cu_seqlens_q.contiguous(), request.cu_seqlens_k.contiguous()
        else:
            q, k, v, cu_seqlens_q, starts_k, seqlens_k, table = pack(request, self.keep_pages)
            q, k, v = operands.inputs(q, k, v)
            options = {**options, "seqused_k": seqlens_k}
            if table is not None:
                options["block_table"] = table
        if self.brings_out:
            out = torch.zeros_like(q) if q.is_contiguous() else q.new_zeros(q.shape)
            lse = _FORWARD_INTO(out, q, k, v, cu_seqlens_q, starts_k, *self.arguments, False, **options)
        else:
            out, lse, state = _FORWARD(q, k, v, cu_seqlens_q, starts_k, *self.arguments, False, **options)[:3]
        if request.cu_seqlens_q is None:
            return *unpack(request, out, lse if operands.keeps_lse else None), state
        if operands.keeps_lse or not self.brings_out:
            padding = padding_of(out, cu_seqlens_q)
            if not self.brings_out:
                out.masked_fill_(padding.view(-1, 1, 1), 0)
            if operands.keeps_lse:
                lse = lse.masked_fill_(padding, torch.inf).contiguous()
        return out, lse, state

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        lse = lse.where(lse != -torch.inf, torch.inf)
        tensors: Any = request[:3]
        layout: Any = None, None
        if not self.dense:
            packing = pack(request)
            tensors, layout = packing[:3], (packing.cu_seqlens_q, packing.starts_k)
            out, lse, dout = out.flatten(0, -3), packed_lse(lse), dout.flatten(0, -3)
        state = lse.new_empty(2, dtype=torch.int64) if request.seed is None else request.seed
        dq, dk, dv = _BACKWARD(
            self.operands.fit(dout), *self.operands.inputs(*tensors), self.operands.fit(out), lse.contiguous(), *layout,
            *self.arguments, state.view(torch.uint64), lse.new_empty((), dtype=torch.uint64), **self.options,
        )  # fmt: skip
        for grad, cu_seqlens in (dq, request.cu_seqlens_q), (dk, request.cu_seqlens_k), (dv, request.cu_seqlens_k):
            if cu_seqlens is not None:
                grad.masked_fill_(padding_of(grad, cu_seqlens)[:, None, None], 0)
        return self.operands.gradients(request, dq, dk, dv)


def _follows_pages(facts: Facts) -> bool:
    return "block_table" in _ARGUMENTS and facts.page_size % _PAGE_MULTIPLE == 0 and facts.cache_leftpad is None


def _windowed(facts: AnyCall) -> bool:
    return facts.window_left >= 0 or facts.window_right > 0


def _bounds(request: AnyCall) -> tuple[int, int]:
    # Told that one query is the most, the operator assumes that every sequence has exactly one.
    max_q = request.seqlen_q if request.cu_seqlens_q is None else max(request.seqlen_q, 2)
    return max_q, max(request.seqlen_k, request.seqlen_q * _windowed(request))
