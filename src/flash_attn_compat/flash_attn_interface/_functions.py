"""flash-attn 2.8's functions. Signatures are spelled out, because callers inspect them."""

from typing import Any

from torch import Tensor

from .._core.append.op import attend_with_cache
from .._core.attention.arguments import BlockSize, Window, cache_layout, make_request, packed_layout, unpack
from .._core.attention.dropout_mask import dropout_mask
from .._core.attention.op import ATTENTION
from .._core.attention.outputs import fa2_lse
from .._core.attention.parts import NewTokens
from .._core.attention.passes import backward_pass, forward_pass
from .._core.attention.request import Request
from .._core.checks import check_tensor
from .._core.dispatch.fields import replaced
from ._earlier_passes import earlier_forms


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Attention of q (batch, seqlen_q, heads, head_dim) over k and v (batch, seqlen_k, heads_k, head_dim).

    With d = i + seqlen_k - seqlen_q, query i sees keys d - left to d + right of `window_size`. A negative side is
    unbounded, and `causal` sets right to 0. Scores go through `softmax_scale` (by default head_dim ** -0.5),
    `softcap`, `alibi_slopes`, `attn_bias` and the mask, in that order.

    Ours, beyond upstream's: `s_aux` (heads,) holds attention sinks. `attn_mask`, which is true where a query sees a
    key, and `attn_bias` broadcast to (batch, heads, seqlen_q, seqlen_k). `key_ranges` (batch, seqlen_q, 2) gives each
    query its keys [first, end), and `tree_mask` (batch, seqlen_q, seqlen_q) those of the last seqlen_q keys that it
    sees. `block_indices` or `block_mask`, with `block_size`, keep only some blocks of keys. `k_scale` and `v_scale` go
    with a quantised k and v. `backend` pins a backend.

    Returns the output, or (out, softmax_lse, S_dmask) with `return_attn_probs`.
    """
    request = make_request(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        s_aux, attn_mask, attn_bias, key_ranges, tree_mask, block_indices, block_mask, block_size, k_scale, v_scale,
        backend,
    )  # fmt: skip
    return _with_probs(request) if return_attn_probs else ATTENTION.run(request).out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` for sequences laid end to end: q is (total_q, heads, head_dim).

    Sequence b holds tokens cu_seqlens[b] to cu_seqlens[b + 1]. With `block_table`, k and v are pages,
    (pages, page_size, heads_k, head_dim), and `cu_seqlens_k` only gives the lengths.
    """
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    check_tensor("cu_seqlens_k", cu_seqlens_k)
    request = make_request(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        s_aux, attn_mask, attn_bias, key_ranges, tree_mask, block_indices, block_mask, block_size, k_scale, v_scale,
        backend, layout=packed_layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table=block_table),
    )  # fmt: skip
    return _with_probs(request) if return_attn_probs else ATTENTION.run(request).out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` on qkv (batch, seqlen, 3, heads, head_dim)."""
    q, k, v = unpack("qkv", qkv, ("batch", "seqlen"))
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
        s_aux=s_aux, attn_mask=attn_mask, attn_bias=attn_bias, key_ranges=key_ranges, tree_mask=tree_mask,
        block_indices=block_indices, block_mask=block_mask, block_size=block_size, backend=backend,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    backend: str | None = None,
) -> Any:
    """`flash_attn_func` on kv (batch, seqlen_k, 2, heads_k, head_dim)."""
    k, v = unpack("kv", kv, ("batch", "seqlen"))
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
        s_aux=s_aux, attn_mask=attn_mask, attn_bias=attn_bias, key_ranges=key_ranges, tree_mask=tree_mask,
        block_indices=block_indices, block_mask=block_mask, block_size=block_size, backend=backend,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    backend: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` on qkv (total, 3, heads, head_dim)."""
    q, k, v = unpack("qkv", qkv, ("total",))
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
        s_aux=s_aux, attn_mask=attn_mask, attn_bias=attn_bias, key_ranges=key_ranges, tree_mask=tree_mask,
        block_indices=block_indices, block_mask=block_mask, block_size=block_size, backend=backend,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    backend: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` on kv (total_k, 2, heads_k, head_dim)."""
    k, v = unpack("kv", kv, ("total",))
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
        s_aux=s_aux, attn_mask=attn_mask, attn_bias=attn_bias, key_ranges=key_ranges, tree_mask=tree_mask,
        block_indices=block_indices, block_mask=block_mask, block_size=block_size, backend=backend,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Write k and v into the caches at `cache_seqlens`, in place, then attend to the caches. For inference only.

    The caches are (batch, capacity, heads_k, head_dim), or with `block_table` (pages, page_size, heads_k, head_dim).
    `cache_seqlens` counts the slots in use, `cache_leftpad` included, and is never advanced. `cache_batch_idx` gives
    each sequence's row. `rotary_cos` and `rotary_sin` rotate q and k by their slots' angles first.

    Returns the output, or (out, softmax_lse) with `return_softmax_lse`.
    """
    request = make_request(
        q, k_cache, v_cache, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False,
        s_aux, attn_mask, attn_bias, key_ranges, tree_mask, block_indices, block_mask, block_size, k_scale, v_scale,
        backend, layout=cache_layout(q, cache_seqlens, cache_leftpad, cache_batch_idx, block_table),
        new=NewTokens(k, v, None, rotary_cos, rotary_sin, None, bool(rotary_interleaved)),
        num_splits=num_splits, needs_lse=return_softmax_lse,
    )  # fmt: skip
    result = attend_with_cache(request)
    return (result.out, fa2_lse(result.lse)) if return_softmax_lse else result.out


# Private upstream, but ring attention and diffusers import them. Like upstream's, they ignore autocast.


@earlier_forms
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (out, softmax_lse, S_dmask, rng_state)."""
    request = make_request(
        q, k, v, dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes,
        autocast=False,
    )  # fmt: skip
    return forward_pass(request, return_softmax)


@earlier_forms
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (out, softmax_lse, S_dmask, rng_state). The output's padding is zeroed whatever `zero_tensors` says."""
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    check_tensor("cu_seqlens_k", cu_seqlens_k)
    placeholder = block_table is not None and seqused_k is not None  # the table gives places, and seqused_k lengths
    layout = packed_layout(
        cu_seqlens_q, None if placeholder else cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        seqused_k=seqused_k, cache_leftpad=leftpad_k, block_table=block_table,
    )  # fmt: skip
    request = make_request(
        q, k, v, dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes,
        layout=layout, autocast=False,
    )  # fmt: skip
    return forward_pass(request, return_softmax)


@earlier_forms
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills dq, dk and dv from `out` and `softmax_lse`, which may span more keys than k. Returns softmax_d."""
    request = make_request(
        q, k, v, dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes,
        deterministic, autocast=False, seed=rng_state,
    )  # fmt: skip
    return backward_pass(request, dout, out, softmax_lse, (dq, dk, dv))[1]


@earlier_forms
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` for sequences laid end to end. `zero_tensors` zeroes the rows outside them."""
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    check_tensor("cu_seqlens_k", cu_seqlens_k)
    request = make_request(
        q, k, v, dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes,
        deterministic, autocast=False, seed=rng_state,
        layout=packed_layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
    )  # fmt: skip
    return backward_pass(request, dout, out, softmax_lse, (dq, dk, dv), zero_tensors)[1]


def _with_probs(request: Request) -> tuple[Tensor, Tensor, Tensor]:
    request = replaced(request, needs_lse=True, needs_dropout_mask=request.scores.dropout_p > 0)
    out, lse, _ = ATTENTION.run(request)
    return out, fa2_lse(lse), dropout_mask(request) if request.options.needs_dropout_mask else out.new_empty(0)
