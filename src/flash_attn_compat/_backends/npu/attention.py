"""Ascend NPUs, through torch_npu's fused operators. docs/ascend.md says which call takes which."""

import torch
from torch import Tensor

from ..._core.attention.backend import Backend
from ..._core.attention.request import Facts, Gradients, Request, Result
from ..._core.attention.transfers import downloaded
from ..common.results import descaled_queries, finished, finished_gradients
from . import block_sparse, fusion, infer, operators, packed, prompt, tiles
from .tokens import Batch, Rows, Saved, flat, read_batch, trimmed
from .vendor import has_operator, stack

_MAX_HEADS = 256


class Npu(Backend):
    name = "npu"
    devices = ("npu",)
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    features = frozenset({
        "varlen", "causal", "window", "attention_chunk", "gqa", "head_dim_v", "alibi", "sinks", "dropout", "lse",
        "backward", "seqused_q", "seqused_k", "leftpad", "batch_idx", "paged", "int8", "int4", "fp8",
        "block_indices", "block_mask", "deterministic", "qv", "descale",
    })  # fmt: skip
    reads_on_host = True
    verified = "Checked against torch_npu's schemas and host code, with simulated kernels. It has not run on an NPU."

    def unavailable(self) -> str | None:
        return stack().problem

    def details(self, facts: Facts | None = None) -> list[str]:
        if facts is not None or stack().problem:
            return []
        return [f"Ascend {stack().chip}, CANN {'.'.join(map(str, stack().cann)) or 'of an unknown release'}"]

    def declines(self, facts: Facts) -> list[str]:
        if stack().chip == "310P":
            return prompt.obstacles(facts)
        reasons = [f"{reason} by npu_fusion_attention" for reason in super().declines(facts)]
        if not has_operator("npu_fusion_attention", "actual_seq_qlen"):
            reasons.append("this torch_npu lacks npu_fusion_attention; install 2.5 or later")
        for what, size, limit in (
            ("the number of heads", facts.heads, _MAX_HEADS),
            ("head_dim" if facts.qv is None else "head_dim with qv", _channels(facts), _max_channels(facts)),
            ("the longest sequence", max(facts.seqlen_q, facts.seqlen_k), fusion.MAX_TOKENS),
        ):
            if size > limit:
                reasons.append(f"{what} is {size}; npu_fusion_attention takes at most {limit}")
        if torch.float8_e4m3fn in (facts.k.dtype, facts.v.dtype) and stack().chip != "950":
            reasons.append(f"an fp8 cache needs an Ascend 950, and this is the {stack().chip}; use int8")
        if facts.qv is not None and (
            facts.mask.block_k or facts.mask.attention_chunk or facts.scores.alibi_slopes is not None
        ):
            reasons.append("qv is not supported with block_indices, block_mask, attention_chunk or alibi_slopes")
        if facts.scores.dropout_p and (obstacle := _dropout_obstacle(facts)):
            reasons.append(f"dropout is not supported with {obstacle}")
        return reasons

    def forward(self, request: Request) -> Result:
        """The operators' own sinks need CANN 8.5, and some drop them on the 950, so `finished` adds them."""
        out, lse, seed = _forward(read_batch(_descaled(request)))
        lse = lse if lse is None else lse.reshape(request.out_shape[:-1]).transpose(-1, -2)
        return finished(request, out.reshape(request.out_shape), lse, seed)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        batch = read_batch(downloaded(request, also=("seed",)))
        saved = Saved(flat(out), lse.transpose(-1, -2).flatten(0, -2), flat(dout))
        with operators.determinism(request.options.deterministic):
            return finished_gradients(request, *_backward(batch, saved)[:3])


def _descaled(request: Request) -> Request:
    qv = None if request.qv is None else descaled_queries(request._replace(q=request.qv))
    return request._replace(q=descaled_queries(request), qv=qv)


def _forward(batch: Batch) -> Rows:
    request = batch.request
    if not batch.live:
        out = flat(request.q.new_zeros(request.out_shape))
        return Rows(out, out.new_full(out.shape[:-1], -torch.inf, dtype=torch.float32))
    if stack().chip == "310P":
        return prompt.forward(trimmed(batch))
    if block_sparse.fits(request):
        return block_sparse.forward(batch)
    if _needs_tiles(batch):
        return tiles.forward(batch)
    batch = trimmed(batch)
    return packed.forward(batch) or infer.forward(batch) or fusion.forward(batch)


def _backward(batch: Batch, saved: Saved) -> Gradients:
    request = batch.request
    if not batch.live:
        return Gradients(*(x.new_zeros(x.shape) for x in (request.q, request.k, request.v)))
    if block_sparse.fits_backward(request):
        return block_sparse.backward(batch, saved)
    if _needs_tiles(batch):
        return tiles.backward(batch, saved)
    return fusion.backward(trimmed(batch), saved)


def _channels(facts: Facts) -> int:
    """qv and the values count as more channels of the queries and the keys."""
    return max(facts.head_dim, facts.head_dim_v) if facts.qv is None else facts.head_dim + facts.head_dim_v


def _max_channels(facts: Facts) -> int:
    """CANN 8.5 raised the limit for the forward pass, but not in the operator that has ALiBi."""
    return 768 if stack().cann >= (8, 5) and not facts.options.needs_grad and facts.scores.alibi_slopes is None else 512


def _needs_tiles(batch: Batch) -> bool:
    request = batch.request
    if request.mask.block_k or request.mask.attention_chunk:
        return True
    if request.scores.alibi_slopes is None:
        return False
    return not _has_alibi() or any(s.seqlen_q != s.seqlen_k for s in batch.live.values())


def _has_alibi() -> bool:
    return has_operator("npu_fusion_attention_v2", "pse_type")


def _dropout_obstacle(facts: Facts) -> str | None:
    """The backward pass gets the random state of one fused call, so dropout cannot go where a call may be split."""
    if facts.mask.block_k or facts.mask.attention_chunk:
        return "block_indices, block_mask or attention_chunk"
    lengths = (
        facts.layout.cu_seqlens_q,
        facts.layout.cu_seqlens_k,
        facts.layout.seqused_q,
        facts.layout.seqused_k,
        facts.layout.cache_leftpad,
    )
    dense = all(tensor is None for tensor in lengths)
    if facts.scores.alibi_slopes is not None:
        if not dense or facts.seqlen_q != facts.seqlen_k:
            return "alibi_slopes, unless the call is dense with as many queries as keys"
        if stack().chip == "950":
            return "alibi_slopes on the 950, where npu_fusion_attention_v2 draws no random state"
        if not _has_alibi():
            return "alibi_slopes before torch_npu 2.7"
    keys = facts.batch * facts.seqlen_k if facts.page_size else facts.k.shape[:-2].numel()
    tokens = 0 if dense else max(facts.q.shape[:-2].numel(), keys)
    if facts.batch > (fusion.MAX_BATCH if dense else fusion.MAX_SEQUENCES) or tokens > fusion.MAX_TOKENS:
        return f"more than {fusion.MAX_SEQUENCES} sequences or {fusion.MAX_TOKENS} tokens in one call"
    return None


BACKEND = Npu()
