"""One attention call, in the single form that all signatures produce and all backends read."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

Fields = TypeVar("Fields", bound=tuple[Any, ...])  # a named tuple


class Request(NamedTuple):
    """Independent fields, tensors first. The operators' schemas are derived from these annotations.

    Axes: B sequences, Sq queries, Sk keys, H query heads, Hk key heads, D and Dv channels.

    torch 2.6 cannot compile a named tuple's properties, slices or `_replace`. Code that the compiler traces, which is
    all that runs above the operators, uses the functions below this class instead.
    """

    q: Tensor  # (B, Sq, H, D), or (total_q, H, D) with cu_seqlens_q
    k: Tensor  # (B, Sk, Hk, D), (total_k, Hk, D) with cu_seqlens_k, or (pages, page_size, Hk, D) with block_table
    v: Tensor  # as k, with Dv
    qv: Tensor | None = None  # as q, with Dv: a second query, scored against v
    cu_seqlens_q: Tensor | None = None  # (B + 1,)
    cu_seqlens_k: Tensor | None = None  # (B + 1,); with block_table it only gives the lengths
    seqused_q: Tensor | None = None  # (B,) queries in use; the rest are padding
    seqused_k: Tensor | None = None  # (B,) slots in use, left padding and appended tokens included
    cache_leftpad: Tensor | None = None  # (B,) slots before the first key
    cache_batch_idx: Tensor | None = None  # (B,) each sequence's row of k, or of block_table
    block_table: Tensor | None = None  # (B, pages per sequence)
    k_scale: Tensor | None = None  # key = stored * k_scale; broadcasts against the unpacked k
    v_scale: Tensor | None = None
    qk_descale: Tensor | None = None  # (B, Hk) multiplies softmax_scale
    v_descale: Tensor | None = None  # (B, Hk) multiplies the output
    alibi_slopes: Tensor | None = None  # (H,) or (B, H)
    s_aux: Tensor | None = None  # (H,) attention sinks
    block_indices: Tensor | None = None  # q's leading axes + (Hk or 1, topk)
    block_mask: Tensor | None = None  # (B or 1, H or Hk or 1, q_blocks, k_blocks)
    seed: Tensor | None = None  # (2,) int64, with dropout. In a backward pass: the forward's Result.seed
    softmax_scale: float = 1.0
    window_left: int = -1  # -1 is unbounded
    window_right: int = -1  # causal is 0
    attention_chunk: int = 0  # if positive, a query sees only the chunk of keys that holds its diagonal
    softcap: float = 0.0
    dropout_p: float = 0.0
    max_seqlen_q: int = -1  # the caller's bound; -1 if there is none. Read seqlen_q instead
    max_seqlen_k: int = -1
    block_q: int = 0  # queries per tile of block_mask
    block_k: int = 0  # keys per block of block_mask or block_indices
    num_splits: int = 0  # a scheduling hint; 0 leaves it to the backend
    deterministic: bool = False
    from_cache: bool = False  # k and v are a KV cache
    needs_lse: bool = False  # the caller reads Result.lse
    needs_dropout_mask: bool = False  # dropout must follow core/dropout.py, so that the mask can be shown
    needs_grad: bool = False  # a backward pass may follow, on the same backend
    backend: str = ""  # the pin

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
        return _CACHE_LABELS.get(field, field) if self.from_cache else field


_CACHE_LABELS = {"k": "k_cache", "v": "v_cache", "seqused_k": "cache_seqlens"}
TENSOR_COUNT = Request._fields.index("softmax_scale")
TENSOR_FIELDS = Request._fields[:TENSOR_COUNT]


def named(kind: type[Fields], values: Sequence[Any]) -> Fields:
    """A named tuple of all its fields. Its constructor is much slower, but is the only way that torch 2.6 compiles."""
    return kind(*values) if is_dynamo_compiling() else tuple.__new__(kind, values)


def replaced(fields: Fields, **changes: Any) -> Fields:
    kind: Any = type(fields)
    values = list(fields)
    for name, value in changes.items():
        values[kind._fields.index(name)] = value
    return named(kind, values)


def batch_size(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    return q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1


def out_shape(q: Tensor, v: Tensor) -> tuple[int, ...]:
    return (*q.shape[:-1], _channels(v))


def lse_shape(q: Tensor) -> tuple[int, ...]:
    *batch, tokens, heads, _ = q.shape
    return (*batch, heads, tokens)


def compute_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _channels(stored: Tensor) -> int:
    return stored.shape[-1] * (8 if stored.dtype == torch.int32 else 1)


class Result(NamedTuple):
    out: Tensor  # request.out_shape, contiguous, in q's dtype
    lse: Tensor | None  # request.lse_shape, -inf for an empty row. None only without needs_lse and needs_grad
    seed: Tensor | None = None  # (2,) int64, from a backend that draws its own dropout; handed back to its backward


class Gradients(NamedTuple):
    """Contiguous, in the shapes and dtypes of q, k and v."""

    dq: Tensor
    dk: Tensor
    dv: Tensor


class Spec(NamedTuple):
    """What is known of a tensor without reading it."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


# A request with a Spec in the place of each tensor: hashable, and all that checks and routing may look at.
Facts = Request
