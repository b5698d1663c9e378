"""PyTorch's memory-efficient kernel on a whole call at once: for fp32, wide heads, and GPUs before Ampere."""

from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor

from ...core.request import Facts, Gradients, Request, Result
from ...core.sequences import locate_tokens
from .operands import Operands, result, sum_heads
from .operators import BOTTOM_RIGHT, LSE_ALIGNMENT, NO_MASK, aten, padded_lse, without_groups
from .packing import FEW_TOKENS, Packing, is_dense, pack, packed_lse, past_the_end, unpack

# For a packed call, the operator sizes its scratch space as if all sequences were as long as the longest.
_MOST_PADDING = 8


def serves(facts: Facts) -> bool:
    if facts.window_left >= 0 or facts.window_right > 0:
        return False
    if is_dense(facts):
        return not (_causal(facts) and facts.seqlen_q > facts.seqlen_k)
    tokens = facts.q.shape[:-2].numel()
    return not facts.dropout_p and facts.batch * facts.seqlen_q <= max(_MOST_PADDING * tokens, FEW_TOKENS)


@dataclass(frozen=True)
class Efficient:
    operands: Operands

    def forward(self, request: Request) -> Result:
        if is_dense(request):
            q, k, v = request[:3]
            out, lse, seed, offset = self._forward(request, q, k[: len(q)], v[: len(q)], (None,) * 4)
            state = torch.stack([seed, offset]).to(q.device, non_blocking=True) if request.dropout_p else None
            return result(request, out, lse[..., : q.shape[1]].contiguous(), state)
        packing = _pack(request)
        q, k, v = (x[None] for x in packing[:3])
        out, lse, *_ = self._forward(request, q, k, v, _layout(request, packing), packing.seqlens_k)
        sequence, place = locate_tokens(packing.cu_seqlens_q, len(packing.q))
        blind = _blind(packing, sequence)
        lse = lse[sequence, :, place.clamp(max=lse.shape[-1] - 1)].T.masked_fill(blind, -torch.inf)
        return result(request, *unpack(request, out[0].masked_fill_(blind[:, None, None], 0), lse))

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        if is_dense(request):
            layout = None, None, request.seqlen_q, request.seqlen_k
            grads = self._backward(request, (*request[:3], out, dout), padded_lse(lse), layout)
            return self.operands.gradients(request, *grads)
        packing = _pack(request)
        starts, ends = packing.cu_seqlens_q[:-1, None], packing.cu_seqlens_q[1:, None]
        tokens = starts + torch.arange(request.seqlen_q + -request.seqlen_q % LSE_ALIGNMENT, device=lse.device)
        lse = packed_lse(lse)[:, tokens.clamp(max=len(packing.q) - 1)].where(tokens < ends, torch.inf)
        tensors = tuple(x.flatten(0, -3)[None] for x in (*packing[:3], out, dout))
        lse = rearrange(lse, "head sequence q -> sequence head q").contiguous()
        dq, dk, dv = self._backward(request, tensors, lse, _layout(request, packing))
        dq.masked_fill_(_blind(packing, locate_tokens(packing.cu_seqlens_q, len(packing.q))[0])[:, None, None], 0)
        padding = past_the_end(packing.k, packing.starts_k)[:, None, None]
        return self.operands.gradients(request, dq, dk.masked_fill_(padding, 0), dv.masked_fill_(padding, 0))

    def _forward(
        self, request: Request, q: Tensor, k: Tensor, v: Tensor, layout: Any, seqlens_k: Tensor | None = None
    ) -> Any:
        return aten._efficient_attention_forward.default(
            *without_groups(self.operands.inputs(q, k, v)), None, *layout, request.dropout_p, _mask_type(request), True,
            scale=self.operands.scale, seqlen_k=seqlens_k,
        )[:4]  # fmt: skip

    def _backward(self, request: Request, tensors: Any, lse: Tensor, layout: Any) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, dout = tensors
        state = lse.new_empty(2, dtype=torch.int64) if request.seed is None else request.seed
        if request.dropout_p and state.is_cuda and not torch.cuda.is_current_stream_capturing():
            state = state.cpu()  # where the operator reads it, outside a graph
        dq, dk, dv, _ = aten._efficient_attention_backward.default(
            self.operands.fit(dout), *without_groups(self.operands.inputs(q, k, v)), None,
            self.operands.fit(out).contiguous(), *layout, lse, request.dropout_p, *state, _mask_type(request), False,
            scale=self.operands.scale, num_splits_key=1 if request.deterministic else None,
        )  # fmt: skip
        return dq, sum_heads(dk, request.heads_k), sum_heads(dv, request.heads_k)


def _causal(facts: Facts) -> bool:
    return facts.window_right == 0 and facts.seqlen_q > 1


def _mask_type(request: Request) -> int:
    return BOTTOM_RIGHT if _causal(request) else NO_MASK


def _pack(request: Request) -> Packing:
    """The causal mask goes wrong with more queries than keys, so the surplus becomes a sequence without keys."""
    packing = pack(request)
    if not _causal(request):
        return packing
    surplus = (packing.cu_seqlens_q.diff() - _key_counts(packing)).clamp(min=0)
    cu_seqlens_q, starts_k = (repeat(x, "n -> (n 2)")[:-1].clone() for x in (packing.cu_seqlens_q, packing.starts_k))
    cu_seqlens_q[1::2] += surplus
    lengths = packing.seqlens_k
    if lengths is not None:
        lengths = torch.stack([torch.zeros_like(lengths), lengths], 1).flatten()
    return packing._replace(cu_seqlens_q=cu_seqlens_q, starts_k=starts_k, seqlens_k=lengths)


def _layout(request: Request, packing: Packing) -> tuple[Tensor, Tensor, int, int]:
    return packing.cu_seqlens_q, packing.starts_k, request.seqlen_q, request.seqlen_k


def _key_counts(packing: Packing) -> Tensor:
    return packing.starts_k.diff() if packing.seqlens_k is None else packing.seqlens_k


def _blind(packing: Packing, sequence: Tensor) -> Tensor:
    """(total_q,): true for a query that sees no key."""
    return past_the_end(packing.q, packing.cu_seqlens_q) | (_key_counts(packing)[sequence] == 0)
