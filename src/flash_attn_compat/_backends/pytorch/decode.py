"""GQA decoding for operators without GQA: a group's heads become queries, so that the cache is not repeated."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.attention.request import Facts, Request
from ..common.sdpa import needs_bias
from .operands import Method, Outputs


def serves(facts: Facts) -> bool:
    """Whether each sequence has one query, which sees all of its keys alike."""
    return (
        facts.heads != facts.heads_k
        and len(facts.q.shape) == 4
        and facts.q.shape[1] == 1
        and facts.mask.window_left < 0
        and not facts.mask.attention_chunk
        and not facts.scores.dropout_p
        and not needs_bias(facts)
        and facts.layout.seqused_q is None
    )


def folded(facts: Facts) -> Facts:
    """The facts of the call that `GroupsAsQueries` makes."""
    shape = torch.Size((facts.batch, facts.heads // facts.heads_k, facts.heads_k, facts.head_dim))
    return facts._replace(q=facts.q._replace(shape=shape), window_right=-1, max_seqlen_q=-1)


@dataclass(frozen=True)
class GroupsAsQueries(Method):
    folded: Method
    unfolded: Method  # for the backward pass

    @property
    def title(self) -> str:
        return self.folded.title

    @property
    def has_lse(self) -> bool:
        return self.folded.has_lse and self.unfolded.has_lse

    def is_direct(self, facts: Facts) -> bool:
        return not facts.options.needs_grad and self.folded.is_direct(folded(facts))

    def forward(self, request: Request) -> Outputs:
        batch, _, heads, head_dim = request.q.shape
        q = request.q.reshape(batch, request.heads_k, -1, head_dim).transpose(1, 2)  # (B, group, Hk, D)
        out, lse, _ = self.folded.forward(request._replace(q=q, window_right=-1, max_seqlen_q=-1))
        out = out.transpose(1, 2).reshape(batch, 1, heads, -1)
        return out, lse if lse is None else lse.reshape(batch, heads, 1), None

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        return self.unfolded.backward(request, out, lse, dout)
