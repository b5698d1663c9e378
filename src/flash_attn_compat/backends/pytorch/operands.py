"""Putting tensors into the form that PyTorch's operators take, and their results back into ours."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

import torch
from einops import reduce
from torch import Tensor
from torch.nn.functional import pad

from ...core.attention.request import AnyCall, Facts, Gradients, Request, Result
from ...core.attention.sequences import padding_of
from ...core.attention.sinks import fold_sinks


@dataclass(frozen=True, slots=True)
class Operands:
    dtype: torch.dtype
    width: int  # the one head size of q, k and v. Zero channels change no score
    alignment: int  # of pointers and strides, in elements
    softmax_scale: float
    scale: float  # positive, because kernels scale scores that are already masked to -inf. The sign goes into q
    converts: bool  # whether the call's dtype, head sizes or scale differ from the operator's
    keeps_lse: bool

    @classmethod
    def of(cls, facts: Facts, dtype: torch.dtype, width: int, alignment: int) -> "Operands":
        scale = facts.softmax_scale
        converts = scale <= 0 or (facts.q.dtype, facts.head_dim, facts.head_dim_v) != (dtype, width, width)
        return cls(dtype, width, alignment, scale, abs(scale) or 1.0, converts, reads_lse(facts))

    def signed(self, q: Tensor) -> Tensor:
        return q if self.softmax_scale > 0 else q * (self.softmax_scale / self.scale)

    def fit(self, x: Tensor) -> Tensor:
        """x itself, wherever the operator can take it as it is."""
        if x.dtype != self.dtype:
            x = x.to(self.dtype)
        if x.shape[-1] != self.width:
            x = pad(x, (0, self.width - x.shape[-1]))
        if x.storage_offset() % self.alignment or not _aligned(self.alignment, x.stride()):
            x = x.clone(memory_format=torch.contiguous_format)
        return x

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        alignment = self.alignment
        shifted = alignment > 1 and gcd(q.storage_offset(), k.storage_offset(), v.storage_offset()) % alignment
        if self.converts or shifted or not _aligned(alignment, q.stride(), k.stride(), v.stride()):
            return self.fit(self.signed(q)), self.fit(k), self.fit(v)
        return q, k, v

    def result(self, request: Request, out: Tensor, lse: Tensor | None, seed: Tensor | None = None) -> Result:
        if request.s_aux is not None:
            out, lse = with_sinks(request, out, lse)
        if self.converts:
            out = _trim(out, request.head_dim_v, request.q.dtype)
        return Result(out.contiguous(), lse, seed)

    def gradients(self, request: Request, dq: Tensor, dk: Tensor, dv: Tensor) -> Gradients:
        pairs = zip((self.signed(dq), dk, dv), request[:3], strict=True)
        return Gradients(*(_trim(grad, x.shape[-1], x.dtype).view(x.shape) for grad, x in pairs))


def reads_lse(facts: AnyCall) -> bool:
    return facts.needs_lse or facts.needs_grad or facts.s_aux is not None


def with_sinks(request: Request, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    assert lse is not None and request.s_aux is not None
    out, lse = fold_sinks(out, lse, request.s_aux)
    if request.cu_seqlens_q is not None or request.seqused_q is not None:
        padding = padding_of(request.q, request.cu_seqlens_q, request.seqused_q)  # it has no sink either
        lse = lse.masked_fill(padding.unsqueeze(-2), -torch.inf)
    return out, lse


def sum_heads(grad: Tensor, heads_k: int) -> Tensor:
    """The gradient of K or V, from that of its copy for each query head."""
    return grad if grad.shape[-2] == heads_k else reduce(grad, "... (kv g) d -> ... kv d", "sum", kv=heads_k)


@lru_cache(maxsize=256)
def _aligned(alignment: int, *tensors: tuple[int, ...]) -> bool:
    return all(last == 1 and 0 not in strides and not gcd(*strides) % alignment for *strides, last in tensors)


def _trim(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    x = x if x.shape[-1] == width else x[..., :width]
    return (x if x.dtype == dtype else x.to(dtype)).contiguous()
