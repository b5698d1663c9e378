"""GQA decoding for operators without GQA: a group's heads become queries, so that the cache is not repeated."""

from dataclasses import dataclass

from einops import rearrange
from torch import Tensor

from ...core.backend import Kernel
from ...core.request import Facts, Gradients, Request, Result
from .operands import result


def serves(facts: Facts) -> bool:
    """Whether each sequence has one query, which sees all of its keys alike."""
    return (
        facts.heads != facts.heads_k
        and len(facts.q.shape) == 4
        and facts.q.shape[1] == 1
        and facts.window_left < 0
        and not facts.attention_chunk
        and not facts.dropout_p
        and facts.alibi_slopes is None
        and facts.seqused_q is None
    )


@dataclass(frozen=True)
class GroupsAsQueries:
    kernel: Kernel

    def forward(self, request: Request) -> Result:
        q = rearrange(request.q, "b 1 (kv g) d -> b g kv d", kv=request.heads_k)
        out, lse, _ = self.kernel.forward(request._replace(q=q, window_right=-1, max_seqlen_q=-1, s_aux=None))
        lse = lse if lse is None else rearrange(lse, "b kv g -> b (kv g) 1")
        return result(request, rearrange(out, "b g kv d -> b 1 (kv g) d"), lse)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        return self.kernel.backward(request, out, lse, dout)
