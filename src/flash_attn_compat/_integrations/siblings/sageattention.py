"""SageAttention's functions. They are exact here, so the options of its quantisation have no effect."""

from typing import Any

from torch import Tensor

from ..._core.attention.op import ATTENTION
from ..._core.checks import check_shape, check_tensor
from ...flash_attn_interface import flash_attn_varlen_func
from ...pytorch._heads_first import laid_out_like, request_of
from .packed import top_left_ranges


def sageattn(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False, sm_scale: float | None = None,
    return_lse: bool = False, *, attn_mask: Tensor | None = None, dropout_p: float = 0.0, scale: float | None = None,
    **quantization: Any,
) -> Any:  # fmt: skip
    """The last options are SDPA's, because programs put this function in its place."""
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f"tensor_layout is {tensor_layout!r}; it must be 'HND' or 'NHD'")
    for name, x in ("q", q), ("k", k), ("v", v):
        check_tensor(name, x)
        check_shape(name, x, **dict.fromkeys(("batch", *tensor_layout)))
    if tensor_layout == "NHD":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scale = scale if sm_scale is None else sm_scale
    out, lse, _ = ATTENTION.run(request_of(q, k, v, attn_mask, dropout_p, is_causal, scale, needs_lse=return_lse))
    out = laid_out_like(out.transpose(1, 2), q) if tensor_layout == "HND" else out.contiguous()
    return (out, lse) if return_lse else out


def sageattn_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    is_causal: bool = False, sm_scale: float | None = None, smooth_k: bool = True, **quantization: Any,
) -> Tensor:  # fmt: skip
    mask: dict[str, Any] = {"causal": is_causal}
    if is_causal and cu_seqlens_q is not cu_seqlens_k:
        mask = {"key_ranges": top_left_ranges(cu_seqlens_q, cu_seqlens_k, len(q))}
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, sm_scale, **mask
    )


def _cuda(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False,
    qk_quant_gran: str = "per_thread", sm_scale: float | None = None, pv_accum_dtype: str = "fp32",
    smooth_k: bool = True, **options: Any,
) -> Any:  # fmt: skip
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, **options)


def _triton(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", quantization_backend: str = "triton",
    is_causal: bool = False, attn_mask: Tensor | None = None, sm_scale: float | None = None, smooth_k: bool = True,
    return_lse: bool = False, **options: Any,
) -> Any:  # fmt: skip
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **options)


ATTENTION_FUNCTIONS = NAMES = {
    "sageattn": sageattn,
    "sageattn_varlen": sageattn_varlen,
    "sageattn_qk_int8_pv_fp16_triton": _triton,
    **{f"sageattn_qk_int8_pv_{kernel}": _cuda for kernel in ("fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")},
}
