"""What the ways of running a call on PyTorch's operators have in common."""

from typing import NamedTuple

import torch
from einops import reduce
from torch import Tensor

from ..._core.attention.request import Facts, Request
from ..common.tensors import aligned, widened

Inputs = tuple[Tensor, Tensor, Tensor]  # q, k and v, or their gradients
Outputs = tuple[Tensor, Tensor | None, Tensor | None]  # the output, the LSE and dropout's state


class Operands(NamedTuple):
    """The form in which an operator takes q, k and v."""

    dtype: torch.dtype
    width: int  # the least head size
    alignment: int  # of pointers and strides, in bytes

    def fit(self, x: Tensor) -> Tensor:
        return aligned(widened(x.to(self.dtype), self.width), self.alignment)

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> Inputs:
        return self.fit(q), self.fit(k), self.fit(v)

    def suit(self, facts: Facts) -> bool:
        """Whether the call's dtype and head sizes need no conversion."""
        return facts.q.dtype == self.dtype and min(facts.head_dim, facts.head_dim_v) >= self.width


class Method:
    """A way to run a call whose scale is positive. `finished` and `finished_gradients` take what it returns."""

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def has_lse(self) -> bool:
        return True

    @property
    def has_dropout(self) -> bool:
        return False

    @property
    def takes_groups(self) -> bool:
        """Whether it does GQA without repeating K and V."""
        return False

    def is_direct(self, facts: Facts) -> bool:
        """Whether it takes one launch, and copies neither K nor V."""
        return False

    def forward(self, request: Request) -> Outputs:
        raise NotImplementedError

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q, k and v, and that of the bias if it is needed."""
        raise NotImplementedError


def without_groups(inputs: Inputs) -> Inputs:
    """With a head of K and V for each query head, for operators without GQA."""
    q, k, v = inputs
    group = q.shape[-2] // k.shape[-2]
    return inputs if group == 1 else (q, k.repeat_interleave(group, -2), v.repeat_interleave(group, -2))


def sum_heads(grad: Tensor, heads_k: int) -> Tensor:
    """The gradient of K or V, from that of its copy for each query head."""
    return grad if grad.shape[-2] == heads_k else reduce(grad, "... (kv g) d -> ... kv d", "sum", kv=heads_k)
