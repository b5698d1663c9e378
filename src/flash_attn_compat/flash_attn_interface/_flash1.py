"""flash-attn 1's functions. Its causal mask lines up the first query with the first key, and not the last ones."""

from typing import Any

import torch
from torch import Tensor

from .._core.attention.sequences import locate_tokens
from .._core.checks import check_shape
from .._core.dispatch.tensors import check_readable
from ._earlier_passes import padded_lse
from ._functions import flash_attn_varlen_func


def flash_attn_unpadded_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    """`flash_attn_varlen_func`. The LSE of `return_attn_probs` is (batch, heads, max_seqlen_q rounded up to 16)."""
    check_readable("cu_seqlens_q", cu_seqlens_q)
    check_readable("cu_seqlens_k", cu_seqlens_k)
    options: dict[str, Any] = {
        "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k,
        "dropout_p": dropout_p, "softmax_scale": softmax_scale, "deterministic": deterministic,
    }  # fmt: skip
    if causal and cu_seqlens_q is not cu_seqlens_k and not cu_seqlens_q.equal(cu_seqlens_k):
        if return_attn_probs:
            raise NotImplementedError("return_attn_probs with causal needs cu_seqlens_q and cu_seqlens_k to be equal")
        return _causal_from_the_start(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    result = flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal, return_attn_probs=return_attn_probs, **options
    )
    if not return_attn_probs:
        return result
    out, lse, dropout_mask = result
    return out, padded_lse(lse, cu_seqlens_q, int(max_seqlen_q) + -int(max_seqlen_q) % 16), dropout_mask


def flash_attn_unpadded_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    check_readable("kv", kv)
    check_shape("kv", kv, total=None, two=2, heads=None, head_dim=None)
    k, v = kv.unbind(1)
    return flash_attn_unpadded_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, return_attn_probs, deterministic,
    )  # fmt: skip


def flash_attn_unpadded_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    check_readable("qkv", qkv)
    check_shape("qkv", qkv, total=None, three=3, heads=None, head_dim=None)
    q, k, v = qkv.unbind(1)
    return flash_attn_unpadded_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, return_attn_probs, deterministic,
    )  # fmt: skip


def flash_attn_unpadded_qkvpacked_split_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen0: int,
    max_seqlen1: int,
    batch_size0: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Tensor:
    """Upstream runs the first `batch_size0` sequences in a kernel of their own, which changes no result."""
    if return_attn_probs:
        raise NotImplementedError("return_attn_probs is not supported here; use flash_attn_unpadded_qkvpacked_func")
    return flash_attn_unpadded_qkvpacked_func(
        qkv, cu_seqlens, max(max_seqlen0, max_seqlen1), dropout_p, softmax_scale, causal, deterministic=deterministic
    )


def _causal_from_the_start(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, options: dict[str, Any]
) -> Tensor:
    """The queries and keys that both sides have form a square causal problem, and later queries see every key."""
    for name, tensor in ("q", q), ("k", k), ("v", v):
        check_readable(name, tensor)
    check_shape("cu_seqlens_k", cu_seqlens_k, offsets=len(cu_seqlens_q))
    shared = torch.minimum(cu_seqlens_q.diff(), cu_seqlens_k.diff())
    cu_shared = torch.nn.functional.pad(shared.cumsum(0, dtype=torch.int32), (1, 0))

    def in_square(cu_seqlens: Tensor, total: int) -> Tensor:
        sequence, position = locate_tokens(cu_seqlens, total)
        return position < shared[sequence]

    queries, keys = in_square(cu_seqlens_q, len(q)), in_square(cu_seqlens_k, len(k))
    later = flash_attn_varlen_func(q[~queries], k, v, cu_seqlens_q - cu_shared, cu_seqlens_k, **options)
    square = flash_attn_varlen_func(q[queries], k[keys], v[keys], cu_shared, cu_shared, causal=True, **options)
    out = square.new_empty(len(q), *square.shape[1:])
    out[queries], out[~queries] = square, later
    return out
