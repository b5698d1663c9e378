"""GQA decoding for operators without GQA: a group's heads become queries, so that the cache is not repeated."""

from dataclasses import dataclass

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
        batch, _, heads, head_dim = request.q.shape
        q = request.q.reshape(batch, request.heads_k, -1, head_dim).transpose(1, 2)  # (B, group, Hk, D)
        out, lse, _ = self.kernel.forward(request._replace(q=q, window_right=-1, max_seqlen_q=-1, s_aux=None))
        lse = lse if lse is None else lse.view(batch, heads, 1)
        return result(request, out.transpose(1, 2).reshape(batch, 1, heads, -1), lse)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        return self.kernel.backward(request, out, lse, dout)
