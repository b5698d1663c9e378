"""One call of the gated delta rule, in the form that both signatures produce and all backends read."""

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple  # generic before Python 3.11

from ..dispatch.fields import Shaped, Spec, T

L2NORM_EPSILON = 1e-6  # x / sqrt(sum(x * x) + epsilon)


class Call(NamedTuple, Generic[T]):
    """The fields that requests and their facts share. The operators' schemas are derived from these annotations.

    Axes: B rows, T tokens, N sequences, Hk key heads, H value heads, K and V channels.
    Value head h reads key head h // (H / Hk). Strides are arbitrary.
    """

    q: T  # (B, T, Hk, K)
    k: T  # as q
    v: T  # (B, T, H, V), in q's dtype
    g: T  # (B, T, H) the logarithm of each token's decay, in any float dtype
    beta: T  # (B, T, H) in any float dtype
    initial_state: T | None = None  # (N, H, K, V) in any float dtype; never written
    cu_seqlens: T | None = None  # (N + 1,) with B = 1. Tokens past the last offset get zero output and gradients
    scale: float = 1.0  # multiplies q
    l2norm: bool = False  # normalise q and k first
    output_final_state: bool = False
    recurrent: bool = False  # a scheduling hint: the caller expects few tokens
    needs_grad: bool = False  # a backward pass may follow, on the same backend
    backend: str = ""  # the pinned backend, if any
    cu_seqlens_cpu: T | None = None  # a scheduling hint: cu_seqlens on the host. Only eager calls have it
    use_graph: bool = False  # a scheduling hint: a CUDA graph will capture the call

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def seqlen(self) -> int:
        """The tokens of one row: with cu_seqlens, those of all sequences."""
        return self.q.shape[1]

    @property
    def heads(self) -> int:
        return self.v.shape[2]

    @property
    def heads_k(self) -> int:
        return self.k.shape[2]

    @property
    def head_dim(self) -> int:
        return self.k.shape[3]

    @property
    def head_dim_v(self) -> int:
        return self.v.shape[3]

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        return self.sequences, self.heads, self.head_dim, self.head_dim_v

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the final state."""
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    def label(self, field: str) -> str:
        """The name by which the caller knows a field."""
        return field


class Request(Call[Tensor]):
    __slots__ = ()


class Facts(Call[Spec]):
    """Hashable, and all that checks and routing may look at."""

    __slots__ = ()


AnyCall = Call[Shaped]  # for code that serves a request and its facts alike


class Result(NamedTuple):
    """Contiguous, and sharing no memory with an input."""

    out: Tensor  # in v's shape and dtype
    final_state: Tensor | None  # request.state_shape, in request.compute_dtype. None only without output_final_state


class Gradients(NamedTuple):
    """In the shapes of the inputs. The operator casts them to the inputs' dtypes."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dg: Tensor
    dbeta: Tensor
    dinitial_state: Tensor | None  # None only without initial_state


class OutputGradients(NamedTuple):
    """What a backward pass takes beside the request."""

    dout: Tensor
    dfinal_state: Tensor | None
