"""PyTorch's memory-efficient kernel on a whole call at once: for fp32, wide heads, and GPUs before Ampere."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ...core.attention.backend import Kernel
from ...core.attention.request import Facts, Gradients, Request, Result
from ...core.attention.sequences import locate_tokens, padding_of
from .operands import Operands, sum_heads
from .operators import BOTTOM_RIGHT, LSE_ALIGNMENT, NO_MASK, aten, padded_lse, without_groups
from .packing import FEW_TOKENS, Packing, is_dense, pack, packed_lse, unpack

# For a packed call, the operator sizes its scratch space as if all sequences were as long as the longest.
_MOST_PADDING = 8


def serves(facts: Facts) -> bool:
    if facts.window_left >= 0 or facts.window_right > 0:
        return False
    if is_dense(facts):
        return not (_causal(facts) and facts.seqlen_q > facts.seqlen_k)
    tokens = facts.q.shape[:-2].numel()
    return not facts.dropout_p and facts.batch * facts.seqlen_q <= max(_MOST_PADDING * tokens, FEW_TOKENS)


class Efficient(Kernel):
    def __init__(self, facts: Facts, operands: Operands) -> None:
        self.operands, self.dense = operands, is_dense(facts)
        self.spare_rows = facts.k.shape[0] > facts.batch
        self.causal = _causal(facts)
        self.mask_type = BOTTOM_RIGHT if self.causal else NO_MASK
        self.bounds = facts.seqlen_q, facts.seqlen_k

    def forward(self, request: Request) -> Result:
        if not self.dense:
            return self.operands.result(request, *self._packed(request))
        q, k, v = request[:3]
        if self.spare_rows:
            k, v = k[: len(q)], v[: len(q)]
        out, lse, seed, offset = self._forward(request, q, k, v, (None,) * 4)
        state = torch.stack([seed, offset]).to(q.device, non_blocking=True) if request.dropout_p else None
        lse = lse[..., : q.shape[1]].contiguous() if self.operands.keeps_lse else None
        return self.operands.result(request, out, lse, state)

    def _packed(self, request: Request) -> tuple[Tensor, Tensor | None]:
        packing = self._pack(request)
        q, k, v = packing.q.unsqueeze(0), packing.k.unsqueeze(0), packing.v.unsqueeze(0)
        out, lse, *_ = self._forward(request, q, k, v, self._layout(packing), packing.seqlens_k)
        if request.cu_seqlens_q is None and not self.causal:  # each row of the LSE is then a row of q
            blind = _key_counts(packing) == 0
            out = out.view(*request.q.shape[:3], -1).masked_fill_(blind.view(-1, 1, 1, 1), 0)
            if not self.operands.keeps_lse:
                return out, None
            return out, lse[..., : out.shape[1]].masked_fill(blind.view(-1, 1, 1), -torch.inf)
        blind = _blind(packing)
        out = out[0].masked_fill_(blind.view(-1, 1, 1), 0)
        if not self.operands.keeps_lse:
            return unpack(request, out, None)
        sequence, place = locate_tokens(packing.cu_seqlens_q, len(packing.q))
        lse = lse[sequence, :, place.clamp(max=lse.shape[-1] - 1)].T.masked_fill(blind, -torch.inf)
        return unpack(request, out, lse)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        if self.dense:
            layout = None, None, *self.bounds
            grads = self._backward(request, (*request[:3], out, dout), padded_lse(lse), layout)
            return self.operands.gradients(request, *grads)
        packing = self._pack(request)
        starts, ends = packing.cu_seqlens_q[:-1, None], packing.cu_seqlens_q[1:, None]
        tokens = starts + torch.arange(request.seqlen_q + -request.seqlen_q % LSE_ALIGNMENT, device=lse.device)
        lse = packed_lse(lse)[:, tokens.clamp(max=len(packing.q) - 1)].where(tokens < ends, torch.inf)
        tensors = tuple(x.flatten(0, -3)[None] for x in (*packing[:3], out, dout))
        lse = rearrange(lse, "head sequence q -> sequence head q").contiguous()
        dq, dk, dv = self._backward(request, tensors, lse, self._layout(packing))
        dq.masked_fill_(_blind(packing)[:, None, None], 0)
        padding = padding_of(packing.k, packing.starts_k)[:, None, None]
        return self.operands.gradients(request, dq, dk.masked_fill_(padding, 0), dv.masked_fill_(padding, 0))

    def _forward(
        self, request: Request, q: Tensor, k: Tensor, v: Tensor, layout: Any, seqlens_k: Tensor | None = None
    ) -> Any:
        return aten._efficient_attention_forward.default(
            *without_groups(self.operands.inputs(q, k, v)), None, *layout, request.dropout_p, self.mask_type, True,
            scale=self.operands.scale, seqlen_k=seqlens_k,
        )[:4]  # fmt: skip

    def _backward(self, request: Request, tensors: Any, lse: Tensor, layout: Any) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, dout = tensors
        state = lse.new_empty(2, dtype=torch.int64) if request.seed is None else request.seed
        if request.dropout_p and state.is_cuda and not torch.cuda.is_current_stream_capturing():
            state = state.cpu()  # where the operator reads it, outside a graph
        dq, dk, dv, _ = aten._efficient_attention_backward.default(
            self.operands.fit(dout), *without_groups(self.operands.inputs(q, k, v)), None,
            self.operands.fit(out).contiguous(), *layout, lse, request.dropout_p, *state, self.mask_type, False,
            scale=self.operands.scale, num_splits_key=1 if request.deterministic else None,
        )  # fmt: skip
        return dq, sum_heads(dk, request.heads_k), sum_heads(dv, request.heads_k)

    def _pack(self, request: Request) -> Packing:
        packing = pack(request)
        return _without_surplus(packing) if self.causal and not _square(packing) else packing

    def _layout(self, packing: Packing) -> tuple[Tensor, Tensor, int, int]:
        return packing.cu_seqlens_q, packing.starts_k, *self.bounds


def _causal(facts: Facts) -> bool:
    return facts.window_right == 0 and facts.seqlen_q > 1


def _square(packing: Packing) -> bool:
    """Whether each sequence is known, without reading a tensor, to have as many keys as queries."""
    return packing.cu_seqlens_q is packing.starts_k and packing.seqlens_k is None


def _without_surplus(packing: Packing) -> Packing:
    """The causal mask goes wrong with more queries than keys, so the surplus becomes a sequence without keys."""
    surplus = (packing.cu_seqlens_q.diff() - _key_counts(packing)).clamp(min=0)
    cu_seqlens_q, starts_k = (x.repeat_interleave(2)[:-1] for x in (packing.cu_seqlens_q, packing.starts_k))
    cu_seqlens_q[1::2] += surplus
    lengths = packing.seqlens_k
    if lengths is not None:
        lengths = torch.stack([torch.zeros_like(lengths), lengths], 1).flatten()
    return packing._replace(cu_seqlens_q=cu_seqlens_q, starts_k=starts_k, seqlens_k=lengths)


def _key_counts(packing: Packing) -> Tensor:
    return packing.starts_k.diff() if packing.seqlens_k is None else packing.seqlens_k


def _blind(packing: Packing) -> Tensor:
    """(total_q,): true for a query that sees no key."""
    padding = padding_of(packing.q, packing.cu_seqlens_q)
    if _square(packing):
        return padding
    sequence, _ = locate_tokens(packing.cu_seqlens_q, len(packing.q))
    return padding | (_key_counts(packing)[sequence] == 0)
