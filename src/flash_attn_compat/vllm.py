"""The functions of vLLM's build of flash-attn, `vllm.vllm_flash_attn`.

`fa_version` does not choose a kernel, and every version takes every option. It sets the LSE of a row that sees no key,
as upstream's does: +inf for 2, and -inf for 3 and 4.
"""

from typing import Any

import torch
from torch import Tensor

from ._core.attention import dialects
from ._core.attention.arguments import Window, cache_layout, make_request, packed_layout
from ._core.attention.dialects import attend_dialect, splits
from ._core.attention.outputs import fa2_lse
from ._core.attention.parts import NewTokens
from ._core.checks import check_tensor
from ._core.dispatch.fields import replaced
from ._core.mirror import fa4_masks

__all__ = [
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int | Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int | Tensor,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Any:
    """Attention of packed queries (total_q, heads, head_dim) over packed keys, or over pages with `block_table`.

    `cu_seqlens_k` or `seqused_k` gives the key lengths. `q_v` is a second query, scored against v; unlike
    FlashAttention-3's, it leaves the default scale at head_dim ** -0.5. `dynamic_causal` (batch,) takes the place of
    `causal`. `gather_kv_indices` (total_q, topk) lists the keys that each query sees, or -1.

    Returns the output, which is `out` if that is given, or (out, softmax_lse) with `return_softmax_lse`.
    """
    _check_version(fa_version)
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    if cu_seqlens_k is None and seqused_k is None:
        raise ValueError("cu_seqlens_k and seqused_k are both None; one of them must give the key lengths")
    if return_attn_probs:
        raise NotImplementedError("return_attn_probs has no return value in vLLM's form; use return_softmax_lse")
    if cp_world_size != 1 or cp_rank != 0 or cp_tot_seqused_k is not None:
        raise NotImplementedError(
            "keys interleaved over ranks are not supported, "
            "so cp_world_size must be 1, cp_rank must be 0 and cp_tot_seqused_k must be None"
        )
    if output_scale is not None:
        raise NotImplementedError("output_scale is not supported, because no backend quantises its output")
    if mask_mod is not None or aux_tensors is not None or aux_tensor_leading_dims is not None:
        raise NotImplementedError(fa4_masks.NEEDS_REAL_FA4.format("mask_mod or aux_tensors"))
    if gather_kv_indices is None and gather_kv_valid_length is not None:
        raise ValueError("gather_kv_valid_length needs gather_kv_indices, which is None")
    causal = causal if dynamic_causal is None else False
    if q_v is not None:
        check_tensor("q", q)
        check_tensor("q_v", q_v)
        softmax_scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    layout = packed_layout(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k=seqused_k, block_table=block_table
    )
    request = make_request(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, s_aux,
        layout=layout, qv=q_v, num_splits=splits(num_splits), needs_lse=return_softmax_lse, backend=backend,
        dialect="vllm",
    )  # fmt: skip
    if dynamic_causal is not None:
        request = replaced(request, **fa4_masks.causal_sequences(request, dynamic_causal))
    if block_sparse_tensors is not None:
        request = replaced(request, **fa4_masks.listed_blocks(request, block_sparse_tensors))
    if gather_kv_indices is not None:
        gathered = fa4_masks.gathered_keys(request, gather_kv_indices, gather_kv_valid_length)
        request = replaced(request, **gathered, **fa4_masks.shared_keys(request))
    out, lse = attend_dialect(request, (q_descale, k_descale, v_descale), out)
    if lse is not None and return_softmax_lse and gather_kv_indices is not None and q_v is not None:
        lse = lse.mT.contiguous()  # as FlashAttention-4's kernel for latent attention has it
    return (out, fa2_lse(lse) if fa_version == 2 else lse) if return_softmax_lse else out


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
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """flash-attn 2.8's function of this name, with `out` and the descales. Older releases of vLLM call it."""
    _check_version(fa_version)
    request = make_request(
        q, k_cache, v_cache, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux=s_aux,
        layout=cache_layout(q, cache_seqlens, cache_leftpad, cache_batch_idx, block_table),
        new=NewTokens(k, v, None, rotary_cos, rotary_sin, None, bool(rotary_interleaved)),
        num_splits=splits(num_splits), needs_lse=return_softmax_lse, backend=backend,
    )  # fmt: skip
    out, lse = attend_dialect(request, (q_descale, k_descale, v_descale), out)
    return (out, fa2_lse(lse) if fa_version == 2 else lse) if return_softmax_lse else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An int32 tensor to pass as `scheduler_metadata`. Results and speed are the same without it."""
    return dialects.scheduler_metadata(cache_seqlens)


def is_fa_version_supported(fa_version: int, device: Any = None) -> bool:
    _check_version(fa_version)
    return True


def fa_version_unsupported_reason(fa_version: int, device: Any = None) -> str | None:
    _check_version(fa_version)
    return None


def _check_version(fa_version: int) -> None:
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version is {fa_version!r}; it must be 2, 3 or 4")
