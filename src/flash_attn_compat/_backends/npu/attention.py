"""Ascend NPUs, through torch_npu's fused operators. docs/ascend.md says which call takes which."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.attention.backend import Backend, Kernel
from ..._core.attention.features import has_tensor_masks
from ..._core.attention.miniature import query_count
from ..._core.attention.request import AnyCall, Facts, Gradients, Request, Result
from ..._core.attention.transfers import downloaded
from ..common.results import descaled_queries, finished, finished_gradients
from . import block_sparse, fusion, infer, operators, packed, prompt, tiles
from .tokens import Batch, Rows, Saved, flat, read_batch, trimmed
from .vendor import has_operator, stack

_MAX_HEADS = 256


@dataclass(frozen=True)
class Operators(Kernel):
    """npu_fusion_attention can serve every call. These faster operators get the calls that they take."""

    name: str
    in_place: tuple[Callable[[Batch], Rows | None], ...] = ()  # they read a cache where it lies
    sparse_softmax: int | None = None  # inner_precise of the block-sparse operator; None leaves that operator out

    def kernel(self, facts: Facts) -> Kernel:
        return self

    def forward(self, request: Request) -> Result:
        """The operators' own sinks need CANN 8.5, and some drop them on the 950, so `finished` adds them."""
        out, lse, seed = self._forward(read_batch(_descaled(request)))
        lse = lse if lse is None else lse.reshape(request.out_shape[:-1]).transpose(-1, -2)
        return finished(request, out.reshape(request.out_shape), lse, seed)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        batch = read_batch(downloaded(request, also=("seed",)))
        saved = Saved(flat(out), lse.transpose(-1, -2).flatten(0, -2), flat(dout))
        with operators.determinism(out.device) if request.options.deterministic else nullcontext():
            return finished_gradients(request, *self._backward(batch, saved)[:3])

    def _forward(self, batch: Batch) -> Rows:
        request = batch.request
        if not batch.live:
            out = flat(request.q.new_zeros(request.out_shape))
            return Rows(out, out.new_full(out.shape[:-1], -torch.inf, dtype=torch.float32))
        if stack().chip == "310P":
            return prompt.forward(trimmed(batch))
        if self.sparse_softmax is not None:
            return block_sparse.forward(batch, self.sparse_softmax)
        if _needs_tiles(batch):
            return tiles.forward(batch)
        batch = trimmed(batch)
        return next(filter(None, (attend(batch) for attend in self.in_place)), None) or fusion.forward(batch)

    def _backward(self, batch: Batch, saved: Saved) -> Gradients:
        request = batch.request
        if not batch.live:
            return Gradients(*(x.new_zeros(x.shape) for x in (request.q, request.k, request.v)))
        if self.sparse_softmax is not None and block_sparse.fits_backward(request):
            return block_sparse.backward(batch, saved)
        if _needs_tiles(batch):
            return tiles.backward(batch, saved)
        return fusion.backward(trimmed(batch), saved)


class Npu(Backend):
    name = "npu"
    devices = ("npu",)
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    features = frozenset({
        "varlen", "causal", "window", "attention_chunk", "gqa", "head_dim_v", "alibi", "sinks", "dropout", "lse",
        "backward", "seqused_q", "seqused_k", "leftpad", "batch_idx", "paged", "int8", "int4", "fp8",
        "block_indices", "block_mask", "deterministic", "qv", "descale", "attn_mask", "attn_bias", "key_ranges",
        "tree_mask",
    })  # fmt: skip
    reads_on_host = True
    verified = "Checked against torch_npu's schemas and host code, with simulated kernels. It has not run on an NPU."

    def unavailable(self) -> str | None:
        return stack().problem

    def details(self, facts: Facts | None = None) -> list[str]:
        if facts is not None:
            return infer.advice(facts)
        if stack().problem:
            return []
        return [f"Ascend {stack().chip}, CANN {'.'.join(map(str, stack().cann)) or 'of an unknown release'}"]

    def declines(self, facts: Facts) -> list[str]:
        if stack().chip == "310P":
            return prompt.obstacles(facts)
        reasons = [f"{reason} by npu_fusion_attention" for reason in super().declines(facts)]
        if not has_operator("npu_fusion_attention_v2", "pse_type"):
            reasons.append("this torch_npu lacks npu_fusion_attention_v2; install 2.6 or later")
        for what, size, limit in (
            ("the number of heads", facts.heads, _MAX_HEADS),
            ("head_dim" if facts.qv is None else "head_dim with qv", _channels(facts), _max_channels(facts)),
            ("the longest sequence", max(facts.seqlen_q, facts.seqlen_k), fusion.MAX_TOKENS),
        ):
            if size > limit:
                reasons.append(f"{what} is {size}; npu_fusion_attention takes at most {limit}")
        if torch.float8_e4m3fn in (facts.k.dtype, facts.v.dtype) and stack().chip != "950":
            reasons.append(f"an fp8 cache needs an Ascend 950, and this is the {stack().chip}; use int8")
        if facts.scores.dropout_p and (obstacle := _dropout_obstacle(facts)):
            reasons.append(f"dropout is not supported with {obstacle}")
        return reasons

    def regime(self, request: Request) -> tuple[int, bool]:
        return query_count(request), not self.declines(request)  # type: ignore[arg-type]

    def unproven(self, facts: Facts) -> Iterator[Operators]:
        if stack().chip == "310P":
            yield Operators("npu_prompt_flash_attention")
            return
        if block_sparse.fits(facts):
            yield Operators("npu_block_sparse_attention", sparse_softmax=0)
            if stack().chip == "950":  # where most releases have no other
                yield Operators("npu_block_sparse_attention with a 16-bit softmax", sparse_softmax=4)
        elif not _has_own_mask(facts):
            if packed.takes_tensors(facts):
                yield Operators("npu_fused_infer_attention_score, packed", (packed.forward, infer.forward))
            if infer.takes_tensors(facts):
                yield Operators("npu_fused_infer_attention_score", (infer.forward,))
        yield Operators("npu_fusion_attention")

    def kernel(self, facts: Facts) -> Kernel:
        return next(self.unproven(facts))


def _descaled(request: Request) -> Request:
    qv = None if request.qv is None else descaled_queries(request._replace(q=request.qv))
    return request._replace(q=descaled_queries(request), qv=qv)


def _channels(facts: Facts) -> int:
    """qv and the values count as more channels of the queries and the keys."""
    return max(facts.head_dim, facts.head_dim_v) if facts.qv is None else facts.head_dim + facts.head_dim_v


def _max_channels(facts: Facts) -> int:
    """CANN 8.5 raised the limit for the forward pass, but not in the operator that has ALiBi."""
    return 768 if stack().cann >= (8, 5) and not facts.options.needs_grad and facts.scores.alibi_slopes is None else 512


def _has_own_mask(call: AnyCall) -> bool:
    return bool(call.mask.block_k or call.mask.attention_chunk) or has_tensor_masks(call)


def _needs_tiles(batch: Batch) -> bool:
    """The operator's own ALiBi needs as many queries as keys."""
    request, live = batch
    has_alibi = request.scores.alibi_slopes is not None
    return _has_own_mask(request) or (has_alibi and any(s.seqlen_q != s.seqlen_k for s in live.values()))


def _dropout_obstacle(facts: Facts) -> str | None:
    """The backward pass gets the random state of one fused call, so dropout cannot go where a call may be split."""
    if _has_own_mask(facts):
        return "block_indices, block_mask, attention_chunk, attn_mask, attn_bias, key_ranges or tree_mask"
    layout = facts.layout
    lengths = layout.cu_seqlens_q, layout.cu_seqlens_k, layout.seqused_q, layout.seqused_k, layout.cache_leftpad
    dense = all(tensor is None for tensor in lengths)
    if facts.scores.alibi_slopes is not None:
        if not dense or facts.seqlen_q != facts.seqlen_k:
            return "alibi_slopes, unless the call is dense with as many queries as keys"
        if stack().chip == "950":
            return "alibi_slopes on the 950, where npu_fusion_attention_v2 draws no random state"
    keys = facts.batch * facts.seqlen_k if facts.page_size else facts.k.shape[:-2].numel()
    tokens = 0 if dense else max(facts.q.shape[:-2].numel(), keys)
    if facts.batch > (fusion.MAX_BATCH if dense else fusion.MAX_SEQUENCES) or tokens > fusion.MAX_TOKENS:
        return f"more than {fusion.MAX_SEQUENCES} sequences or {fusion.MAX_TOKENS} tokens in one call"
    return None


BACKEND = Npu()
