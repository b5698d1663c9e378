"""Apple's GPUs, where SDPA has fused kernels for some shapes, and neither an LSE nor a backward pass.

The kernels that can be relied on came with torch 2.13. For other shapes SDPA holds all the scores, and in half
precision its causal mask lets later keys through. The decoding kernels of earlier releases misread strided inputs, and
overrun a buffer from 1024 keys on. Matrix products take those calls.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ..._core.attention.request import AnyCall, Facts, Request
from ..common.sdpa import is_plain
from .operands import Inputs, Method, Operands, Outputs
from .operators import Operator, Scores
from .packing import MAX_BATCH
from .pieces import Pieces, Whole
from .products import Products, causal_bias

_DECODE_QUERIES = 8  # the most that SDPA gives to its decoding kernel; more go to its prefill kernel
_DECODE_WIDTHS = (64, 96, 128, 256)
_PREFILL_WIDTHS = (32, 64, 72, 80, 96, 128, 256)


def decodes(call: AnyCall) -> bool:
    return call.seqlen_q <= _DECODE_QUERIES


def method(facts: Facts) -> Method:
    width = max(facts.head_dim, facts.head_dim_v)
    has_sinks = facts.scores.s_aux is not None
    widths = _DECODE_WIDTHS if decodes(facts) else _PREFILL_WIDTHS
    in_fp32 = Operands(torch.float32, width, 1)
    # The sinks' gradient is made from the LSE. Once the scores are there for that, a kernel would only repeat them.
    needs_lse = facts.options.needs_lse or (has_sinks and facts.options.needs_grad)
    if needs_lse or width > widths[-1] or torch.__version__ < "2.13":
        return Pieces(Products(), in_fp32)

    # The prefill kernel rounds the scale and the scaled queries to their dtype. A bias has that dtype too.
    has_values = has_sinks or facts.scores.alibi_slopes is not None or facts.scores.attn_bias is not None
    dtype = facts.q.dtype if decodes(facts) and not has_values else torch.float32
    operands = Operands(dtype, min(size for size in widths if size >= width), 1)
    whole = is_plain(facts) and not has_sinks and facts.batch <= MAX_BATCH
    return FusedForward((Whole if whole else Pieces)(Metal(), operands), Pieces(Products(given_lse=False), in_fp32))


class Metal(Operator):
    """SDPA's kernels, for operands of a head size that one of them takes."""

    title = "SDPA"
    has_lse = False
    takes_sinks = True

    def forward(self, inputs: Inputs, scores: Scores) -> tuple[Tensor, None]:
        if scores.sinks is not None:
            inputs, scores = _sinks_as_a_key(inputs, scores, scores.sinks)
        q, k, v = (x.transpose(1, 2) for x in inputs)
        if q.shape[2] <= _DECODE_QUERIES and (q.shape[2] > k.shape[2] or q.shape[3] not in _DECODE_WIDTHS):
            return Products().forward(inputs, scores)[0], None
        out = scaled_dot_product_attention(
            q, k, v, scores.bias, is_causal=scores.causal, scale=scores.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        return out.transpose(1, 2), None


@dataclass(frozen=True)
class FusedForward(Method):
    """It keeps no LSE. The backward pass finds each piece's softmax again, as it has to compute the scores anyway."""

    fused: Method
    products: Method

    @property
    def title(self) -> str:
        return self.fused.title

    @property
    def takes_groups(self) -> bool:
        return True

    def forward(self, request: Request) -> Outputs:
        return self.fused.forward(request)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        return self.products.backward(request, out, lse, dout)


def _sinks_as_a_key(inputs: Inputs, scores: Scores, sinks: Tensor) -> tuple[Inputs, Scores]:
    """One more token of zeros, whose score comes from the bias alone."""
    q, k, v = inputs
    (batch, seqlen_q, heads, _), seqlen_k = q.shape, k.shape[1]
    bias = q.new_empty(batch, heads, seqlen_q, seqlen_k + 1)
    bias[..., :-1] = causal_bias(q, seqlen_q, seqlen_k) if scores.causal else 0 if scores.bias is None else scores.bias
    bias[..., -1] = sinks.unsqueeze(1)
    k, v = (pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v))
    return (q, k, v), Scores(scores.scale, bias=bias, with_lse=False)
