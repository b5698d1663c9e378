"""One dense piece of attention as matrix products in fp32, for devices that have no kernel for it."""

from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange, reduce
from torch import Tensor

from ..common.matmul import long_matmul
from .operands import Inputs
from .operators import Operator, Scores

_ROUNDING = 2**-21  # of an LSE, relative to it and to the terms of its scores


@dataclass(frozen=True)
class Products(Operator):
    """A GQA group's heads are stacked as more queries, so that K and V are not repeated."""

    title = "matmul"
    is_fused = False
    # Whether `backward` is given an LSE. Otherwise it takes the softmax again, over all the keys that its queries see.
    given_lse: bool = True

    def forward(self, inputs: Inputs, scores: Scores) -> tuple[Tensor, Tensor | None]:
        q, k, v = (_stacked(x, inputs[1].shape[2]) for x in inputs)
        logits = _logits(q, k, inputs[0].shape[2], scores)
        lse = logits.logsumexp(-1) if scores.with_lse else None
        weights = logits.softmax(-1).view(*q.shape[:-1], -1)
        return _unstacked(long_matmul(weights, v), inputs[0].shape[2]), lse

    def backward(self, inputs: Inputs, scores: Scores, out: Tensor, lse: Tensor, dout: Tensor) -> Any:
        """The gradient of the scores follows the other three."""
        heads, heads_k = inputs[0].shape[2], inputs[1].shape[2]
        q, k, v, out, dout = (_stacked(x, heads_k) for x in (*inputs, out, dout))
        logits = _logits(q, k, heads, scores)
        weights = logits.softmax(-1)
        if self.given_lse:  # it may cover more keys. A gap as small as its own rounding says nothing, though
            terms = (q.norm(dim=-1) * k.norm(dim=-1).amax(-1, keepdim=True) * scores.scale).view(lse.shape)
            gap = logits.logsumexp(-1) - lse
            weights.mul_(gap.masked_fill_(gap.abs() < (lse.abs() + terms) * _ROUNDING, 0).exp_().unsqueeze(-1))
        weights = weights.view(*q.shape[:-1], -1)
        delta = reduce(out * dout, "batch kv rows d -> batch kv rows 1", "sum")
        dlogits = (dout @ v.mT).sub_(delta).mul_(weights)
        dq, dk = long_matmul(dlogits, k) * scores.scale, long_matmul(dlogits.mT, q) * scores.scale
        dv = long_matmul(weights.mT, dout)
        return _unstacked(dq, heads), _unstacked(dk, heads_k), _unstacked(dv, heads_k), dlogits.view(logits.shape)


def causal_bias(q: Tensor, seqlen_q: int, seqlen_k: int) -> Tensor:
    """PyTorch's top-left causal mask, in the dtype and on the device of q."""
    ahead = torch.arange(seqlen_k, device=q.device) > torch.arange(seqlen_q, device=q.device).unsqueeze(1)
    return q.new_zeros(seqlen_q, seqlen_k).masked_fill_(ahead, -torch.inf)


def _logits(q: Tensor, k: Tensor, heads: int, scores: Scores) -> Tensor:
    """(batch, head, query, key), from stacked tensors."""
    logits = (q * scores.scale @ k.mT).view(len(q), heads, -1, k.shape[2])
    bias = causal_bias(q, *logits.shape[2:]) if scores.causal else scores.bias
    return logits if bias is None else logits.add_(bias)


def _stacked(x: Tensor, heads_k: int) -> Tensor:
    return rearrange(x, "batch token (kv g) d -> batch kv (g token) d", kv=heads_k).float().contiguous()


def _unstacked(x: Tensor, heads: int) -> Tensor:
    return rearrange(x, "batch kv (g token) d -> batch token (kv g) d", g=heads // x.shape[1])
