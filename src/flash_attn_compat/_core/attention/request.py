"""One attention call, in the single form that all signatures produce and all backends read."""

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple  # generic before Python 3.11

from ..dispatch.fields import Shaped, Spec, T


class Call(NamedTuple, Generic[T]):
    """The fields that requests and their facts share. The operators' schemas are derived from these annotations.

    Axes: B sequences, Sq queries, Sk keys, H query heads, Hk key heads, D and Dv channels.

    torch 2.6 cannot compile a named tuple's properties or slices. Code that the compiler traces, which is all that
    runs above the operators, uses the functions below instead.
    """

    q: T  # (B, Sq, H, D), or (total_q, H, D) with cu_seqlens_q
    k: T  # (B, Sk, Hk, D), (total_k, Hk, D) with cu_seqlens_k, or (pages, page_size, Hk, D) with block_table
    v: T  # as k, with Dv
    qv: T | None = None  # as q, with Dv: a second query, scored against v
    cu_seqlens_q: T | None = None  # (B + 1,)
    cu_seqlens_k: T | None = None  # (B + 1,); with block_table it only gives the lengths
    seqused_q: T | None = None  # (B,) queries in use; the rest are padding
    seqused_k: T | None = None  # (B,) slots in use, left padding and appended tokens included
    cache_leftpad: T | None = None  # (B,) slots before the first key
    cache_batch_idx: T | None = None  # (B,) each sequence's row of k, or of block_table
    block_table: T | None = None  # (B, pages per sequence)
    k_scale: T | None = None  # key = stored * k_scale; broadcasts against the unpacked k
    v_scale: T | None = None
    qk_descale: T | None = None  # (B, Hk) multiplies softmax_scale
    v_descale: T | None = None  # (B, Hk) multiplies the output
    alibi_slopes: T | None = None  # (H,) or (B, H)
    s_aux: T | None = None  # (H,) attention sinks
    block_indices: T | None = None  # q's leading axes + (Hk or 1, topk)
    block_mask: T | None = None  # (B or 1, H or Hk or 1, q_blocks, k_blocks)
    seed: T | None = None  # (2,) int64, with dropout. In a backward pass: the forward's Result.seed
    softmax_scale: float = 1.0
    window_left: int = -1  # -1 is unbounded
    window_right: int = -1  # causal is 0
    attention_chunk: int = 0  # if positive, a query sees only the chunk of keys that holds its diagonal
    softcap: float = 0.0
    dropout_p: float = 0.0
    max_seqlen_q: int = -1  # the caller's bound; -1 if there is none. Backends use seqlen_q instead
    max_seqlen_k: int = -1
    block_q: int = 0  # queries per tile of block_mask
    block_k: int = 0  # keys per block of block_mask or block_indices
    num_splits: int = 0  # a scheduling hint; 0 leaves it to the backend
    deterministic: bool = False
    from_cache: bool = False  # k and v are a KV cache
    needs_lse: bool = False  # the caller reads Result.lse
    needs_dropout_mask: bool = False  # dropout must follow dropout.py, so that the mask can be shown
    needs_grad: bool = False  # a backward pass may follow, on the same backend
    backend: str = ""  # the pinned backend, if any
    dialect: str = ""  # the signature whose names errors use; a key of _DIALECT_LABELS
    fp8_q: bool = False  # q was widened from fp8, and k and v are fp8 with scales of 1: a kernel may work in fp8

    @property
    def batch(self) -> int:
        return batch_size(self.q, self.cu_seqlens_q)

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
        return 0 if self.block_table is None else self.k.shape[1]

    @property
    def capacity(self) -> int:
        """The slots that one sequence of keys can address."""
        return self.k.shape[-3] * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def seqlen_q(self) -> int:
        """An upper bound on the queries of one sequence; exact for a dense call."""
        return self.q.shape[-3] if self.max_seqlen_q < 0 else min(self.max_seqlen_q, self.q.shape[-3])

    @property
    def seqlen_k(self) -> int:
        """An upper bound on the keys of one sequence; exact for a dense call."""
        return self.capacity if self.max_seqlen_k < 0 else min(self.max_seqlen_k, self.capacity)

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
        name = _CACHE_LABELS.get(field, field) if self.from_cache else field
        return _DIALECT_LABELS[self.dialect].get(field, name) if self.dialect else name


class Request(Call[Tensor]):
    __slots__ = ()


class Facts(Call[Spec]):
    """Hashable, and all that checks and routing may look at."""

    __slots__ = ()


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
}


def batch_size(q: Shaped, cu_seqlens_q: Shaped | None) -> int:
    return q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1


def out_shape(q: Shaped, v: Shaped) -> tuple[int, ...]:
    return (*q.shape[:-1], _channels(v))


def lse_shape(q: Shaped) -> tuple[int, ...]:
    *batch, tokens, heads, _ = q.shape
    return (*batch, heads, tokens)


def compute_dtype(q: Shaped) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _channels(stored: Shaped) -> int:
    return stored.shape[-1] * (8 if stored.dtype == torch.int32 else 1)


class Result(NamedTuple):
    out: Tensor  # request.out_shape, contiguous, in q's dtype
    lse: Tensor | None  # request.lse_shape, -inf for an empty row. None if neither the caller nor a gradient needs it
    seed: Tensor | None = None  # (2,) int64, from a backend that draws its own dropout; its backward pass gets it back


class Gradients(NamedTuple):
    """Contiguous, in the shapes and dtypes of q, k and v."""

    dq: Tensor
    dk: Tensor
    dv: Tensor


class Saved(NamedTuple):
    """What a backward pass takes beside the request. `out` and `lse` may span more keys than the request holds."""

    out: Tensor
    lse: Tensor
    dout: Tensor
