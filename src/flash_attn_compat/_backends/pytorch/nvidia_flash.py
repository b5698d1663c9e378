"""The build of FlashAttention-2 inside PyTorch. Its masks are bottom-right, and it takes a whole call at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core.attention.request import AnyCall, Facts, Request
from ..._core.dispatch.torch_private import argument_names
from ..common.layouts import is_dense, normalized
from ..common.results import reads_lse, zero_padding
from ..common.sdpa import has_operators
from .operands import Inputs, Method, Operands, Outputs
from .operators import aten
from .packing import has_packed_keys, pack, packed_lse, unpack

_PAGE_MULTIPLE = 256
_LARGE_SHARED_MEMORY = ((8, 0), (9, 0), (10, 0))


def serves(facts: Facts, operands: Operands, capability: tuple[int, int]) -> bool:
    widest = 192 if facts.options.needs_grad and capability not in _LARGE_SHARED_MEMORY else 256
    return (
        has_operators("_flash_attention_forward", "_flash_attention_backward")
        and "rng_state" in argument_names(aten._flash_attention_backward.default)  # torch 2.7 and later
        and capability >= (8, 0)
        and operands.dtype.itemsize == 2
        and operands.width <= widest
        and not (facts.options.needs_grad and facts.options.deterministic)
        and (facts.layout.block_table is None or (operands.suit(facts) and _follows_pages(facts)))
    )


def _follows_pages(facts: Facts) -> bool:
    """The paged kernel misplaces its LSE. With packed queries, it may even write past the end of that tensor."""
    takes_table = "block_table" in argument_names(aten._flash_attention_forward.default)
    simple = facts.layout.cache_leftpad is None and facts.layout.cu_seqlens_q is None and not facts.scores.dropout_p
    return takes_table and facts.page_size % _PAGE_MULTIPLE == 0 and simple and not reads_lse(facts)


@dataclass(frozen=True)
class Flash(Method):
    operands: Operands
    title = "flash"
    has_dropout = takes_groups = True

    def is_direct(self, facts: Facts) -> bool:
        return self.operands.suit(facts) and (is_dense(facts) or has_packed_keys(facts) or bool(facts.page_size))

    def forward(self, request: Request) -> Outputs:
        if _runs_dense(request):
            inputs = self.operands.inputs(*normalized(request)[:3])
            out, lse, state, *_ = aten._flash_attention_forward(*inputs, return_debug_mask=False, **_options(request))
        else:
            packing = pack(request, keep_pages=True)
            table = {} if packing.block_table is None else {"block_table": packing.block_table}
            out, lse, state, *_ = aten._flash_attention_forward(
                *self.operands.inputs(*packing[:3]), return_debug_mask=False, seqused_k=packing.seqlens_k, **table,
                **_options(request, packing.cu_seqlens_q, packing.starts_k),
            )  # fmt: skip
            out, lse = unpack(request, zero_padding(out, request.layout.cu_seqlens_q), lse)
        lse = lse.masked_fill_(lse == torch.inf, -torch.inf) if reads_lse(request) else None
        return out, lse, state.view(torch.int64) if request.scores.dropout_p else None

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Inputs:
        lse = lse.where(lse != -torch.inf, torch.inf)
        inputs, options = request[:3], _options(request)
        if not _runs_dense(request):
            packing = pack(request)
            inputs, options = packing[:3], _options(request, packing.cu_seqlens_q, packing.starts_k)
            out, lse, dout = out.flatten(0, -3), packed_lse(lse), dout.flatten(0, -3)
        state = lse.new_empty(2, dtype=torch.int64) if request.scores.seed is None else request.scores.seed
        dq, dk, dv = aten._flash_attention_backward(
            *map(self.operands.fit, (dout, *inputs, out)), logsumexp=lse.contiguous(), **options,
            rng_state=state.view(torch.uint64), unused=lse.new_empty((), dtype=torch.uint64),
        )  # fmt: skip
        offsets_q, offsets_k = request.layout.cu_seqlens_q, request.layout.cu_seqlens_k
        return zero_padding(dq, offsets_q), zero_padding(dk, offsets_k), zero_padding(dv, offsets_k)


def _runs_dense(call: AnyCall) -> bool:
    """The operator takes the number of keys for a window's unbounded side. Only a packed call can claim more."""
    return is_dense(call) and not (_windowed(call) and call.seqlen_q > call.seqlen_k)


def _windowed(call: AnyCall) -> bool:
    return call.mask.window_left >= 0 or call.mask.window_right > 0


def _options(call: AnyCall, offsets_q: Tensor | None = None, offsets_k: Tensor | None = None) -> dict[str, Any]:
    """The arguments that both passes take."""
    return {
        "cum_seq_q": offsets_q,
        "cum_seq_k": offsets_k,
        # Told that one query is the most, the operator assumes that every sequence has exactly one.
        "max_q": call.seqlen_q if call.layout.cu_seqlens_q is None else max(call.seqlen_q, 2),
        "max_k": max(call.seqlen_k, call.seqlen_q if _windowed(call) else 0),
        "dropout_p": call.scores.dropout_p,
        "is_causal": call.mask.window_right == 0,
        "scale": call.scores.softmax_scale,
        "window_size_left": call.mask.window_left,
        "window_size_right": call.mask.window_right or -1,
    }
