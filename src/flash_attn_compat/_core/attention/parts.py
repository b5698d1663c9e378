"""The parts of an attention request. The operators' arguments and the key of a plan are derived from their fields.

Axes: B sequences, Sq queries, Sk keys, H query heads, Hk key heads, D and Dv channels. In a mask or a bias, Sq and Sk
count positions in each sequence, and an axis of size 1 is broadcast.
"""

from typing import Any, Generic

from typing_extensions import NamedTuple  # generic before Python 3.11

from ..dispatch.fields import T


class Layout(NamedTuple, Generic[T]):
    """Where each sequence's tokens lie."""

    cu_seqlens_q: T | None = None  # (B + 1,)
    cu_seqlens_k: T | None = None  # (B + 1,); with block_table it only gives the lengths
    seqused_q: T | None = None  # (B,) queries in use; the rest are padding
    seqused_k: T | None = None  # (B,) slots in use, left padding included, and new tokens once they are appended
    cache_leftpad: T | None = None  # (B,) slots before the first key
    cache_batch_idx: T | None = None  # (B,) each sequence's row of k, or of block_table
    block_table: T | None = None  # (B, pages per sequence)
    max_seqlen_q: int = -1  # the caller's bound; -1 if there is none. Backends use the request's seqlen_q instead
    max_seqlen_k: int = -1
    from_cache: bool = False  # k and v are a KV cache


class Mask(NamedTuple, Generic[T]):
    """Which keys a query sees: those that every field allows."""

    attn_mask: T | None = None  # bool, broadcasts to (B, H, Sq, Sk)
    key_ranges: T | None = None  # (B or 1, Sq, 2) or (total_q, 2): each query's keys [first, end)
    tree_mask: T | None = None  # bool (B or 1, Sq, Sq), over the last Sq keys
    block_indices: T | None = None  # q's leading axes + (Hk or 1, topk)
    block_mask: T | None = None  # (B or 1, H or Hk or 1, q_blocks, k_blocks)
    window_left: int = -1  # -1 is unbounded
    window_right: int = -1  # causal is 0
    attention_chunk: int = 0  # if positive, a query sees only the chunk of keys that holds its diagonal
    block_q: int = 0  # queries per tile of block_mask
    block_k: int = 0  # keys per block of block_mask or block_indices


class Scores(NamedTuple, Generic[T]):
    """How a product of q and k becomes a weight."""

    alibi_slopes: T | None = None  # (H,) or (B, H)
    attn_bias: T | None = None  # broadcasts to (B, H, Sq, Sk), and is added after the softcap. -inf hides a key
    s_aux: T | None = None  # (H,) attention sinks
    seed: T | None = None  # (2,) int64, with dropout. In a backward pass: the forward's Result.seed
    softmax_scale: float = 1.0
    softcap: float = 0.0
    dropout_p: float = 0.0


class Storage(NamedTuple, Generic[T]):
    """What quantised tensors stand for."""

    k_scale: T | None = None  # key = stored * k_scale; broadcasts against the unpacked k
    v_scale: T | None = None
    qk_descale: T | None = None  # (B, Hk) multiplies softmax_scale
    v_descale: T | None = None  # (B, Hk) multiplies the output
    fp8_q: bool = False  # q was widened from fp8, and k and v are fp8 with scales of 1: a kernel may work in fp8


class Options(NamedTuple):
    """What the caller needs beside the output, and how the call is to run."""

    needs_lse: bool = False  # the caller reads Result.lse
    needs_dropout_mask: bool = False  # dropout must follow dropout.py, so that the mask can be shown
    needs_grad: bool = False  # a backward pass may follow, on the same backend
    needs_bias_grad: bool = False  # and it must return Gradients.dbias
    deterministic: bool = False
    num_splits: int = 0  # a scheduling hint; 0 leaves it to the backend
    backend: str = ""  # the pinned backend, if any
    dialect: str = ""  # the signature whose names errors use


class NewTokens(NamedTuple):
    """What a call appends to its cache first. A kernel of attention meets any only if it `appends`."""

    k_new: Any = None  # (B, new, Hk, D), or (total_new, Hk, D) with cu_seqlens_k_new
    v_new: Any = None
    cu_seqlens_k_new: Any = None
    rotary_cos: Any = None  # (positions, rotary_dim / 2)
    rotary_sin: Any = None
    rotary_seqlens: Any = None  # (B,) the first new position; by default the first new slot
    rotary_interleaved: bool = True


# A request's defaults. The search for a request's tensors passes over a part that is one of these very objects.
DENSE: Layout[Any] = Layout()
UNQUANTIZED: Storage[Any] = Storage()
NO_TOKENS = NewTokens()
