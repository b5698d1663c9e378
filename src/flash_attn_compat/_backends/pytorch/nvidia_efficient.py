"""PyTorch's memory-efficient kernel on a whole call at once: for fp32, wide heads, and GPUs before Ampere."""

from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ..._core.attention.request import AnyCall, Facts, Request
from ..._core.attention.sequences import locate_tokens, padding_of
from ..common.layouts import is_dense, normalized
from ..common.results import reads_lse, zero_padding
from ..common.tensors import round_up
from . import operators
from .operands import Inputs, Method, Operands, Outputs, sum_heads, without_groups
from .operators import BOTTOM_RIGHT, LSE_ALIGNMENT, NO_MASK, aten, padded_lse
from .packing import Packing, has_packed_keys, pack, packed_lse, unpack

# For a packed call, the operator sizes its scratch space as if all sequences were as long as the longest.
_MOST_PADDING = 8
_FEW_TOKENS = 2**16  # padding up to this many costs too little memory to matter


def serves(facts: Facts) -> bool:
    if facts.mask.window_left >= 0 or facts.mask.window_right > 0 or not operators.Efficient.exists():
        return False
    if is_dense(facts):
        return not (_causal(facts) and facts.seqlen_q > facts.seqlen_k)
    return not facts.scores.dropout_p and is_compact(facts)


def is_compact(call: AnyCall) -> bool:
    """Whether neither the scratch space nor the gathered pages would be much larger than the tensors."""
    if call.page_size and call.batch * call.seqlen_k > max(call.k.shape[:2].numel(), _FEW_TOKENS):
        return False
    return call.batch * call.seqlen_q <= max(_MOST_PADDING * call.q.shape[:-2].numel(), _FEW_TOKENS)


@dataclass(frozen=True)
class Efficient(Method):
    operands: Operands
    title = "efficient"
    has_dropout = True

    def is_direct(self, facts: Facts) -> bool:
        in_place = is_dense(facts) or has_packed_keys(facts)
        return in_place and self.operands.suit(facts) and facts.heads == facts.heads_k

    def forward(self, request: Request) -> Outputs:
        if not is_dense(request):
            return *self._packed(request), None
        out, lse, seed, offset = self._forward(request, normalized(request)[:3])
        state = torch.stack([seed, offset]).to(out.device, non_blocking=True) if request.scores.dropout_p else None
        return out, lse[..., : out.shape[1]], state

    def _packed(self, request: Request) -> tuple[Tensor, Tensor | None]:
        packing = _pack(request)
        out, lse, *_ = self._forward(request, [x.unsqueeze(0) for x in packing[:3]], packing)
        no_keys = _sees_no_key(packing)
        out = out[0].masked_fill_(no_keys.view(-1, 1, 1), 0)
        if not reads_lse(request):
            return unpack(request, out, None)
        sequence, place = locate_tokens(packing.cu_seqlens_q, len(packing.q))
        lse = lse[sequence, :, place.clamp(max=lse.shape[-1] - 1)].T.masked_fill(no_keys, -torch.inf)
        return unpack(request, out, lse)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Inputs:
        if is_dense(request):
            return self._backward(request, (*request[:3], out, dout), padded_lse(lse))
        packing = _pack(request)
        starts, ends = packing.cu_seqlens_q[:-1, None], packing.cu_seqlens_q[1:, None]
        tokens = starts + torch.arange(round_up(request.seqlen_q, LSE_ALIGNMENT), device=lse.device)
        lse = packed_lse(lse)[:, tokens.clamp(max=len(packing.q) - 1)].where(tokens < ends, torch.inf)
        lse = rearrange(lse, "head sequence q -> sequence head q").contiguous()
        tensors = [x.flatten(0, -3).unsqueeze(0) for x in (*packing[:3], out, dout)]
        dq, dk, dv = self._backward(request, tensors, lse, packing)
        dq.masked_fill_(_sees_no_key(packing).view(-1, 1, 1), 0)
        return dq, zero_padding(dk, packing.starts_k), zero_padding(dv, packing.starts_k)

    def _forward(self, request: Request, inputs: Any, packing: Packing | None = None) -> Any:
        return aten._efficient_attention_forward(
            *without_groups(self.operands.inputs(*inputs)), compute_log_sumexp=True,
            seqlen_k=packing and packing.seqlens_k, **_options(request, packing),
        )[:4]  # fmt: skip

    def _backward(self, request: Request, tensors: Any, lse: Tensor, packing: Packing | None = None) -> Inputs:
        q, k, v, out, dout = map(self.operands.fit, tensors)
        state = lse.new_empty(2, dtype=torch.int64) if request.scores.seed is None else request.scores.seed
        if request.scores.dropout_p and state.is_cuda and not torch.cuda.is_current_stream_capturing():
            state = state.cpu()  # where the operator reads it, outside a graph
        dq, dk, dv, _ = aten._efficient_attention_backward(
            dout, *without_groups((q, k, v)), out=out.contiguous(), logsumexp=lse, philox_seed=state[0],
            philox_offset=state[1], bias_requires_grad=False,
            num_splits_key=1 if request.options.deterministic else None, **_options(request, packing),
        )  # fmt: skip
        return dq, sum_heads(dk, request.heads_k), sum_heads(dv, request.heads_k)


def _options(request: Request, packing: Packing | None) -> dict[str, Any]:
    """The arguments that both passes take."""
    return {
        "bias": None,
        "cu_seqlens_q": packing and packing.cu_seqlens_q,
        "cu_seqlens_k": packing and packing.starts_k,
        "max_seqlen_q": request.seqlen_q,
        "max_seqlen_k": request.seqlen_k,
        "dropout_p": request.scores.dropout_p,
        "custom_mask_type": BOTTOM_RIGHT if _causal(request) else NO_MASK,
        "scale": request.scores.softmax_scale,
    }


def _pack(request: Request) -> Packing:
    packing = pack(request)
    return _without_surplus(packing) if _causal(request) and not _square(packing) else packing


def _causal(call: AnyCall) -> bool:
    return call.mask.window_right == 0 and call.seqlen_q > 1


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


def _sees_no_key(packing: Packing) -> Tensor:
    """For each token of q."""
    padding = padding_of(packing.q, packing.cu_seqlens_q)
    if _square(packing):
        return padding
    sequence, _ = locate_tokens(packing.cu_seqlens_q, len(packing.q))
    return padding | (_key_counts(packing)[sequence] == 0)
