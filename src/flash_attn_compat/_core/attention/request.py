"""One attention call, in the single form that all signatures produce and all backends read."""

from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple, Self  # generic before Python 3.11

from ..dispatch.fields import Shaped, Spec, T, replaced
from .parts import DENSE, NO_TOKENS, UNQUANTIZED, Layout, Mask, NewTokens, Options, Scores, Storage


class Call(NamedTuple, Generic[T]):
    """The fields that requests and their facts share. parts.py names the axes.

    torch 2.6 cannot compile a named tuple's properties or slices. Code that the compiler traces, which is all that
    runs above the operators, uses the functions below instead.
    """

    q: T  # (B, Sq, H, D), or (total_q, H, D) with cu_seqlens_q
    k: T  # (B, Sk, Hk, D), (total_k, Hk, D) with cu_seqlens_k, or (pages, page_size, Hk, D) with block_table
    v: T  # as k, with Dv
    qv: T | None = None  # as q, with Dv: a second query, scored against v
    layout: Layout[T] = DENSE
    mask: Mask[T] = Mask()
    scores: Scores[T] = Scores()
    storage: Storage[T] = UNQUANTIZED
    options: Options = Options()
    new: NewTokens = NO_TOKENS

    @classmethod
    def of(cls, q: Any, k: Any, v: Any, **fields: Any) -> Self:
        """From the fields of its parts."""
        return replaced(cls(q, k, v), **fields)

    @property
    def batch(self) -> int:
        return batch_size(self.q, self.layout.cu_seqlens_q)

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def heads_k(self) -> int:
        return self.k.shape[-2]

    @property
    def head_dim(self) -> int:
        return self.q.shape[-1]

    @property
    def head_dim_v(self) -> int:
        return _channels(self.v)

    @property
    def page_size(self) -> int:
        """Tokens per page, or 0 if the keys are not paged."""
        return 0 if self.layout.block_table is None else self.k.shape[1]

    @property
    def capacity(self) -> int:
        """The slots that one sequence of keys can address."""
        table = self.layout.block_table
        return self.k.shape[-3] * (1 if table is None else table.shape[1])

    @property
    def seqlen_q(self) -> int:
        """An upper bound on the queries of one sequence; exact for a dense call."""
        bound = self.layout.max_seqlen_q
        return self.q.shape[-3] if bound < 0 else min(bound, self.q.shape[-3])

    @property
    def seqlen_k(self) -> int:
        """An upper bound on the keys of one sequence; exact for a dense call."""
        bound = self.layout.max_seqlen_k
        return self.capacity if bound < 0 else min(bound, self.capacity)

    @property
    def has_padding(self) -> bool:
        """Whether the queries' lengths lie in a tensor, so that some tokens of q may belong to no sequence."""
        return self.layout.cu_seqlens_q is not None or self.layout.seqused_q is not None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return out_shape(self.q, self.v)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return lse_shape(self.q)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of scores and of the LSE."""
        return compute_dtype(self.q)

    def label(self, field: str) -> str:
        """The name by which the caller knows a field."""
        name = _CACHE_LABELS.get(field, field) if self.layout.from_cache else field
        return _DIALECT_LABELS[self.options.dialect].get(field, name) if self.options.dialect else name


class Request(Call[Tensor]):
    __slots__ = ()
    _replace = replaced


class Facts(Call[Spec]):
    """Hashable, and all that checks and routing may look at."""

    __slots__ = ()
    _replace = replaced


AnyCall = Call[Shaped]  # for code that serves a request and its facts alike

_CACHE_LABELS = {"k": "k_cache", "v": "v_cache", "k_new": "k", "v_new": "v", "seqused_k": "cache_seqlens"}
_DIALECT_LABELS = {
    "fa3": {"block_table": "page_table"},
    "fa3 private": {
        "block_table": "page_table",
        "cache_batch_idx": "kv_batch_idx",
        "cache_leftpad": "leftpad_k",
        "rotary_seqlens": "seqlens_rotary",
    },
    "vllm": {"qv": "q_v"},
    "triton": {"attn_bias": "bias"},
    "pytorch": {"q": "query", "k": "key", "v": "value", "attn_bias": "attn_mask"},
}


def batch_size(q: Shaped, cu_seqlens_q: Shaped | None) -> int:
    return q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1


def query_axes(call: AnyCall) -> dict[str, int]:
    shape = call.q.shape
    return {"batch": shape[0], "seqlen_q": shape[1]} if call.layout.cu_seqlens_q is None else {"total_q": shape[0]}


def out_shape(q: Shaped, v: Shaped) -> tuple[int, ...]:
    *tokens, _ = q.shape
    return (*tokens, _channels(v))


def lse_shape(q: Shaped) -> tuple[int, ...]:
    *batch, tokens, heads, _ = q.shape
    return (*batch, heads, tokens)


def compute_dtype(q: Shaped) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _channels(stored: Shaped) -> int:
    return stored.shape[-1] * (8 if stored.dtype == torch.int32 else 1)


class Result(NamedTuple):
    out: Tensor  # request.out_shape, in q's dtype. Contiguous, though in PyTorch's dialect it may have q's order
    lse: Tensor | None  # request.lse_shape, -inf for an empty row. None if neither the caller nor a gradient needs it
    seed: Tensor | None = None  # (2,) int64, from a backend that draws its own dropout; its backward pass gets it back


class Gradients(NamedTuple):
    """Contiguous, in the shapes and dtypes of q, k, v and attn_bias."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None  # with options.needs_bias_grad


class Saved(NamedTuple):
    """What a backward pass takes beside the request. `out` and `lse` may span more keys than the request holds."""

    out: Tensor
    lse: Tensor
    dout: Tensor
