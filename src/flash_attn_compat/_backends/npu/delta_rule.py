"""The gated delta rule on Ascend: torch_npu's two operators for inference, and delta_rule_chain.py for all else."""

from itertools import pairwise

import torch
from torch import Tensor

from ..._core.attention.sequences import read_offsets
from ..._core.delta_rule.backend import FEATURES, Backend
from ..._core.delta_rule.request import AnyCall, Facts, Gradients, Request, Result
from . import delta_rule_chain as npu_chain
from .tokens import integers
from .vendor import has_kernel, has_operator, stack

_RECURRENT_TOKENS = 8  # in one sequence


class Npu(Backend):
    name = "npu"
    devices = ("npu",)
    dtypes = (torch.float16, torch.bfloat16)
    features = frozenset(FEATURES)
    verified = "Checked against torch_npu's schemas and host code, with simulated kernels. It has not run on an NPU."

    def unavailable(self) -> str | None:
        return stack().problem

    def declines(self, facts: Facts) -> list[str]:
        if stack().chip == "310P":
            return ["the 310P has no operator for the delta rule"]
        inference = _inference_obstacle(facts)
        chain = inference and npu_chain.obstacle(facts)
        return [inference, chain] if inference and chain else super().declines(facts)

    def forward(self, request: Request) -> Result:
        if _inference_obstacle(request):
            return npu_chain.forward(request, _lengths(request))
        return _infer(request, _lengths(request))

    def backward(self, request: Request, dout: Tensor, dfinal_state: Tensor | None) -> Gradients:
        return npu_chain.backward(request, _lengths(request), dout, dfinal_state)


def _inference_obstacle(facts: AnyCall) -> str | None:
    if facts.needs_grad:
        return "torch_npu's delta-rule operators have no backward pass"
    if facts.q.dtype != torch.bfloat16:
        return "torch_npu's delta-rule operators take only bfloat16"
    if _fits_recurrent(facts, facts.seqlen):
        return None
    if not (has_operator("npu_chunk_gated_delta_rule") and has_kernel("aclnnChunkGatedDeltaRule")):
        return "npu_chunk_gated_delta_rule needs torch_npu 2.13 or later, and a CANN that has its kernel"
    if facts.heads > 64 or max(facts.head_dim, facts.head_dim_v) > 128:
        return "npu_chunk_gated_delta_rule takes at most 64 heads of 128 channels"
    return None


def _fits_recurrent(facts: AnyCall, longest: int) -> bool:
    return (
        longest <= _RECURRENT_TOKENS
        and facts.heads <= 256
        and max(facts.head_dim, facts.head_dim_v) <= 512
        and stack().chip != "950"
        and has_operator("npu_recurrent_gated_delta_rule")
        and has_kernel("aclnnRecurrentGatedDeltaRule")
    )


def _lengths(request: Request) -> list[int]:
    if request.cu_seqlens is None:
        return [request.seqlen] * request.sequences
    if request.cu_seqlens_cpu is None:
        offsets = read_offsets("cu_seqlens", request.cu_seqlens, request.seqlen)
    else:
        offsets = read_offsets("cu_seqlens_cpu", request.cu_seqlens_cpu, request.seqlen)
    return [end - start for start, end in pairwise(offsets)]


def _infer(request: Request, lengths: list[int]) -> Result:
    initial = request.q.new_zeros(request.state_shape) if request.initial_state is None else request.initial_state
    live = [index for index, length in enumerate(lengths) if length]  # the operators reject an empty sequence
    if len(live) == len(lengths):
        out, final = _run(request, initial, lengths)
        final = final.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
    else:
        out = request.v.new_empty(0, *request.v.shape[2:])
        final = _copy(initial, torch.float32)
        if live:
            places = integers(live, initial.device)
            out, states = _run(request, initial[places], [lengths[index] for index in live])
            final[places] = states.float()
    return Result(npu_chain.padded(request, out), final)


def _run(request: Request, initial: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """The operators take tokens end to end, and keep each state transposed."""
    total, device = sum(lengths), initial.device
    q, k, v, g, beta = (x.flatten(0, 1)[:total] for x in request[:5])
    if request.l2norm:
        q, k = npu_chain.normalised(q), npu_chain.normalised(k)
    q, k, v, beta = (x.bfloat16().contiguous() for x in (q, k, v, beta))
    if request.cu_seqlens is None:
        counts = torch.full((len(lengths),), request.seqlen, dtype=torch.int32, device=device)
    else:
        counts = integers(lengths, device, torch.int32)
    g = g.float().clamp(min=npu_chain.RESET).contiguous()
    options = {"beta": beta, "g": g, "scale": request.scale, "actual_seq_lengths": counts}
    dtype = torch.float32 if stack().chip == "950" else torch.bfloat16
    state = _copy(initial.mT, dtype)
    if not _fits_recurrent(request, max(lengths)):
        out, state = torch.ops.npu.npu_chunk_gated_delta_rule(q, k, v, initial_state=state, **options)
        return out, state.mT
    # A sequence starts from the slot of its first token, and each token writes a slot of its own.
    options["ssm_state_indices"] = torch.arange(total, dtype=torch.int32, device=device)
    if total == len(lengths):
        return torch.ops.npu.npu_recurrent_gated_delta_rule(q, k, v, state, **options), state.mT
    ends = counts.cumsum(0)
    slots = state.new_zeros(total, *state.shape[1:]).index_put_((ends - counts,), state)
    return torch.ops.npu.npu_recurrent_gated_delta_rule(q, k, v, slots, **options), slots[ends - 1].mT


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous. In torch_npu 2.9.0, `to(dtype, copy=True)` returns x itself if it has that dtype."""
    return x.new_empty(x.shape, dtype=dtype).copy_(x)


BACKEND = Npu()
