"""The gated delta rule on Ascend: torch_npu's two operators for inference, and delta_rule_chain.py for all else."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from einops import einsum, rearrange
from torch import Tensor

from ..._core.attention.sequences import read_offsets
from ..._core.attention.transfers import upload
from ..._core.delta_rule.backend import FEATURES, Backend
from ..._core.delta_rule.request import Facts, Gradients, Request, Result
from . import delta_rule_chain as npu_chain
from .tokens import integers, spread
from .vendor import has_operator, stack

_RECURRENT_TOKENS = 8  # in one sequence
_CARRIED_TOKENS = 64  # up to here, the state stays in fp32

_RECURRENT, _CHUNK = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
# flash-linear-attention-npu and vllm-ascend put another kernel behind that operator. Its first length is an offset.
_REPLACED = f"{_RECURRENT} with an offset"
_CHAIN = "flash-linear-attention-npu"


class Kernel(NamedTuple):
    short: str  # the operator for calls with a few tokens in each sequence
    long: str

    @property
    def name(self) -> str:
        return " beside ".join(dict.fromkeys(self))

    def kernel(self, facts: Facts) -> "Kernel":
        return self

    def forward(self, request: Request) -> Result:
        lengths = _lengths(request)
        operator = self.short if max(lengths) <= _RECURRENT_TOKENS else self.long

        def run(request: Request) -> Result:
            return npu_chain.forward(request, lengths) if operator == _CHAIN else _infer(operator, request, lengths)

        if request.initial_state is not None and 0 < max(lengths) <= _CARRIED_TOKENS:
            return _carried(run, request, request.initial_state.float(), lengths)
        return run(request)

    def backward(self, request: Request, dout: Tensor, dfinal_state: Tensor | None) -> Gradients:
        return npu_chain.backward(request, _lengths(request), dout, dfinal_state)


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
        if any(self.unproven(facts)):
            return super().declines(facts)
        return list(filter(None, (_chunk_obstacle(facts), npu_chain.obstacle(facts))))

    def regime(self, request: Request) -> tuple[bool, bool]:
        return request.seqlen == 1, request.seqlen <= _RECURRENT_TOKENS

    def unproven(self, facts: Facts) -> Iterator[Kernel]:
        recurrent = (_RECURRENT, _REPLACED) if _fits_recurrent(facts) else ()
        if facts.seqlen <= _RECURRENT_TOKENS:
            yield from (Kernel(operator, operator) for operator in recurrent)
        may_be_short = facts.seqlen > _RECURRENT_TOKENS and facts.cu_seqlens is not None
        for long, obstacle in (_CHUNK, _chunk_obstacle), (_CHAIN, npu_chain.obstacle):
            if not obstacle(facts):
                yield from (Kernel(short, long) for short in (*(recurrent if may_be_short else ()), long))

    def kernel(self, facts: Facts) -> Kernel:
        return next(self.unproven(facts))


def _inference_obstacle(facts: Facts) -> str | None:
    if facts.needs_grad:
        return "torch_npu's delta-rule operators have no backward pass"
    return None if facts.q.dtype == torch.bfloat16 else "torch_npu's delta-rule operators take only bfloat16"


def _chunk_obstacle(facts: Facts) -> str | None:
    if obstacle := _inference_obstacle(facts):
        return obstacle
    if not has_operator(_CHUNK):
        return f"{_CHUNK} needs torch_npu 2.13 or later"
    if facts.heads > 64 or max(facts.head_dim, facts.head_dim_v) > 128:
        return f"{_CHUNK} takes at most 64 heads of 128 channels"
    return None


def _fits_recurrent(facts: Facts) -> bool:
    return (
        not _inference_obstacle(facts)
        and facts.heads <= 256
        and max(facts.head_dim, facts.head_dim_v) <= 512
        and stack().chip != "950"
        and has_operator(_RECURRENT)
    )


def _lengths(request: Request) -> list[int]:
    if request.cu_seqlens is None:
        return [request.seqlen] * request.sequences
    if request.cu_seqlens_cpu is None:
        offsets = read_offsets("cu_seqlens", request.cu_seqlens, request.seqlen)
    else:
        offsets = read_offsets("cu_seqlens_cpu", request.cu_seqlens_cpu, request.seqlen)
    return [end - start for start, end in pairwise(offsets)]


def _carried(run: Callable[[Request], Result], request: Request, state: Tensor, lengths: list[int]) -> Result:
    """The operators round a state to 16 bits, which at every step of decoding would undo a slow decay.

    The rule is linear. So they start from zero, on the values less what the decayed state already gives for each key.
    """
    q, k = (npu_chain.normalised(x) if request.l2norm else x.float() for x in (request.q, request.k))
    readers, g = torch.stack([q * request.scale, k], 2), request.g.float()
    if request.cu_seqlens is not None:  # each sequence gets a row
        cells = upload(torch.stack(spread(lengths)), g.device).unbind()
        readers, g = (
            x.new_zeros(len(lengths), max(lengths), *x.shape[2:]).index_put_(cells, x[0, : sum(lengths)])
            for x in (readers, g)
        )
    decay = g.cumsum(1).exp()
    by_key_head = state.unflatten(1, (request.heads_k, -1))
    read = einsum(readers, by_key_head, "n t two kh k, n kh group k v -> n t two kh group v").flatten(3, 4)
    read = read * rearrange(decay, "n t h -> n t 1 h 1")
    by_q, by_k = (read if request.cu_seqlens is None else npu_chain.padded(request, read[cells])).unbind(2)
    out, final = run(request._replace(v=(request.v - by_k).to(request.v.dtype), initial_state=None))
    final = None if final is None else final.addcmul_(state, decay[:, -1, :, None, None])
    return Result(out.add_(by_q), final)


def _infer(operator: str, request: Request, lengths: list[int]) -> Result:
    initial = request.initial_state
    live = [index for index, length in enumerate(lengths) if length]  # the operators reject an empty sequence
    if len(live) == len(lengths):
        out, final = _run(operator, request, initial, lengths)
        final = _copy(final, torch.float32)
    else:
        out = request.v.new_empty(0, *request.v.shape[2:])
        final = _copy(request.v.new_zeros(request.state_shape) if initial is None else initial, torch.float32)
        if live:
            places = integers(live, final.device)
            out, states = _run(operator, request, final[places], [lengths[index] for index in live])
            final[places] = states.float()
    return Result(npu_chain.padded(request, out), final)


def _run(operator: str, request: Request, initial: Tensor | None, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """The operators take tokens end to end, and keep each state transposed."""
    total, device = sum(lengths), request.q.device
    q, k, v, g, beta = (x.flatten(0, 1)[:total] for x in request[:5])
    if request.l2norm:
        q, k = npu_chain.normalised(q), npu_chain.normalised(k)
    q, k, v, beta = (x.bfloat16().contiguous() for x in (q, k, v, beta))
    if request.cu_seqlens is None:
        counts = torch.full((len(lengths),), request.seqlen, dtype=torch.int32, device=device)
    else:
        counts = integers(lengths, device, torch.int32)
    options: dict[str, Any] = {"beta": beta, "scale": request.scale}
    options["g"] = g.float().clamp(min=npu_chain.RESET).contiguous()
    options["actual_seq_lengths"] = torch.nn.functional.pad(counts, (1, 0)) if operator == _REPLACED else counts
    shape = request.heads, request.head_dim_v, request.head_dim
    if operator == _CHUNK:
        dtype = torch.float32 if stack().chip == "950" else torch.bfloat16
        state = q.new_zeros(len(lengths), *shape, dtype=dtype) if initial is None else _copy(initial.mT, dtype)
        out, state = torch.ops.npu.npu_chunk_gated_delta_rule(q, k, v, initial_state=state, **options)
        return out, state.mT
    # Each token writes a slot of its own. Calls this short are carried, so they start from zero.
    slots, indices = q.new_zeros(total, *shape), torch.arange(total, dtype=torch.int32, device=device)
    out = torch.ops.npu.npu_recurrent_gated_delta_rule(q, k, v, slots, ssm_state_indices=indices, **options)
    return out, (slots if total == len(lengths) else slots[counts.cumsum(0) - 1]).mT


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous. In torch_npu 2.9.0, `to(dtype, copy=True)` returns x itself if it has that dtype."""
    return x.new_empty(x.shape, dtype=dtype).copy_(x)


BACKEND = Npu()
