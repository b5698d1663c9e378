"""GQA decoding for operators without GQA: a group's heads become queries, so that the cache is not repeated."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.attention.backend import Kernel
from ...core.attention.request import Facts, Gradients, Request, Result
from .operands import reads_lse, with_sinks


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


def folded(facts: Facts) -> Facts:
    """The facts of the call that `GroupsAsQueries` makes."""
    shape = torch.Size((facts.batch, facts.heads // facts.heads_k, facts.heads_k, facts.head_dim))
    return _with_queries(facts, facts.q._replace(shape=shape))


def _with_queries(request: Any, q: Any) -> Any:
    return request._replace(q=q, window_right=-1, max_seqlen_q=-1, s_aux=None, needs_lse=reads_lse(request))


@dataclass(frozen=True)
class GroupsAsQueries(Kernel):
    folded: Kernel
    unfolded: Kernel

    def forward(self, request: Request) -> Result:
        batch, _, heads, head_dim = request.q.shape
        q = request.q.reshape(batch, request.heads_k, -1, head_dim).transpose(1, 2)  # (B, group, Hk, D)
        out, lse, _ = self.folded.forward(_with_queries(request, q))
        out, lse = out.transpose(1, 2).reshape(batch, 1, heads, -1), lse if lse is None else lse.view(batch, heads, 1)
        if request.s_aux is not None:
            out, lse = with_sinks(request, out, lse)
        return Result(out.contiguous(), lse)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        return self.unfolded.backward(request, out, lse, dout)
