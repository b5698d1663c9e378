"""`flash_attn_3_cuda`: the two passes of FlashAttention-3's compiled extension, as of flash-attn 2.8."""

from torch import Tensor

from ._functions import _flash_attn_backward, _flash_attn_forward

fwd = _flash_attn_forward  # it takes the two sides of the window in the extension's order too


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None, seqused_k: Tensor | None, max_seqlen_q: int | None, max_seqlen_k: int | None,
    softmax_scale: float | None, is_causal: bool, window_size_left: int, window_size_right: int, softcap: float,
    deterministic: bool, sm_margin: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    return _flash_attn_backward(
        dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k,
        dq, dk, dv, softmax_scale, is_causal, (window_size_left, window_size_right), softcap, deterministic,
    )  # fmt: skip
