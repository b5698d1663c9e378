"""Small calls of the gated delta rule, for the first-use check."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .request import Facts, Request

_FEW, _MANY = 8, 70  # tokens. Vendors have other kernels for a few, and work in chunks of 64


class Miniature(NamedTuple):
    dtype: torch.dtype
    heads: tuple[int, int]  # of k and v
    head_dims: tuple[int, int]
    seqlen: int
    packed: bool
    initial_state: bool
    output_final_state: bool
    needs_grad: bool

    @classmethod
    def of(cls, facts: Facts) -> "Miniature":
        heads_k = min(facts.heads_k, 2)
        return cls(
            facts.q.dtype, (heads_k, heads_k * min(facts.heads // facts.heads_k, 2)),
            (facts.head_dim, facts.head_dim_v), next((n for n in (1, _FEW) if facts.seqlen <= n), _MANY),
            facts.cu_seqlens is not None, facts.initial_state is not None, facts.output_final_state, facts.needs_grad,
        )  # fmt: skip

    def calls(self) -> Iterator[Request]:
        yield self._call([self.seqlen, 3 if self.packed else self.seqlen])
        if self.packed and self.seqlen == _MANY:  # the tokens may be those of many short sequences
            yield self._call([2, _FEW, 1])

    def answers(self, kernel: Any, request: Request) -> dict[str, Tensor]:
        out, state = kernel.forward(request)
        found = {"the output": out} | ({"the final state": state} if self.output_final_state else {})
        if self.needs_grad:
            grads = kernel.backward(request, request.v.flip(-1), None)
            found |= {"dq": grads.dq, "dk": grads.dk, "dv": grads.dv}
            found |= {"dg": grads.dg.flatten(1), "dbeta": grads.dbeta.flatten(1)}
        return found

    def _call(self, lengths: list[int]) -> Request:
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        tokens = (1, sum(lengths)) if self.packed else (len(lengths), self.seqlen)
        (heads_k, heads), (head_dim, head_dim_v) = self.heads, self.head_dims
        q, k = torch.nn.functional.normalize(normal(2, *tokens, heads_k, head_dim), dim=-1)
        g, beta = normal(2, *tokens, heads).sigmoid()
        g = g.square() / -4
        g[:, 40:44] = -30  # models have such decays, and a kernel may overflow on them
        q, k, v, beta = (x.to(self.dtype) for x in (q, k, normal(*tokens, heads, head_dim_v), beta))
        state = normal(len(lengths), heads, head_dim, head_dim_v) if self.initial_state else None
        offsets = torch.tensor([0, *accumulate(lengths)], device="cpu") if self.packed else None
        return Request(
            q, k, v, g, beta, state, offsets, output_final_state=self.output_final_state,
            needs_grad=self.needs_grad,
        )  # fmt: skip
