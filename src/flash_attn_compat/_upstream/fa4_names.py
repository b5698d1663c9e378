"""FlashAttention-4's private passes. `cute.interface` serves them on first use.

Their options change order with each beta, so callers name them, and ours take them by keyword alone.
"""

from typing import Any

import torch
from torch import Tensor

from .. import fa3
from .._core.attention.outputs import check_buffer
from ..cute.interface import flash_attn_varlen_func

__all__ = ["_flash_attn_bwd", "_flash_attn_fwd"]


@torch.no_grad()
def _flash_attn_fwd(
    q: Tensor, k: Tensor, v: Tensor, *, window_size_left: int | None = None, window_size_right: int | None = None,
    out: Tensor | None = None, lse: Tensor | None = None, **options: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Takes the options of `flash_attn_varlen_func`, and fills `out` and `lse` if they are given.

    The newest betas return two more values, but callers either unpack two or take the first two.
    """
    if lse is not None:
        options["return_lse"] = True
    new_out, new_lse = flash_attn_varlen_func(q, k, v, window_size=(window_size_left, window_size_right), **options)
    return _filled("out", out, new_out), new_lse if new_lse is None else _filled("lse", lse, new_lse)


def _flash_attn_bwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, dout: Tensor, lse: Tensor,
    softmax_scale: float | None = None, causal: bool = False, softcap: float | None = 0.0, *,
    window_size_left: int | None = None, window_size_right: int | None = None, pack_gqa: bool = False,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, deterministic: bool = False,
    dq: Tensor | None = None, dk: Tensor | None = None, dv: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Returns (dq, dk, dv) for the given `out` and `lse`, and fills those of the three that are given."""
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return fa3._flash_attn_backward(
        dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k,
        dq, dk, dv, softmax_scale, causal, (left, right), softcap or 0.0, deterministic,
    )[:3]  # fmt: skip


def _filled(name: str, buffer: Tensor | None, result: Tensor) -> Tensor:
    if buffer is None:
        return result
    check_buffer(name, buffer, result.shape, result.dtype, result.device)
    return buffer.copy_(result)
