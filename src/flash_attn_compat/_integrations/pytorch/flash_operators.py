"""The copy of flash-attn inside PyTorch, which `torch.nn.attention.varlen` and ring attention libraries call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import fa3
from ..._core.attention.outputs import fill


def _window(left: int | None, right: int | None) -> tuple[int, int]:
    return -1 if left is None else left, -1 if right is None else right


def refuse(**is_given: Any) -> None:
    for name, given in is_given.items():
        if given:
            raise NotImplementedError(f"{name} of PyTorch's CUDA attention operators is not supported on the CPU")


@torch.no_grad()
def _forward(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, max_q: int, max_k: int,
    dropout_p: float, is_causal: bool, return_debug_mask: bool, *, scale: float | None = None,
    window_size_left: int | None = None, window_size_right: int | None = None, seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None, block_table: Tensor | None = None, num_splits: int | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    refuse(dropout_p=dropout_p, return_debug_mask=return_debug_mask, alibi_slopes=alibi_slopes is not None)
    out, lse, *_ = fa3._flash_attn_forward(  # type: ignore[call-arg]
        q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k if block_table is None else None, max_seqlen_q=max_q,
        max_seqlen_k=max_k, seqused_k=seqused_k, page_table=block_table, softmax_scale=scale, causal=is_causal,
        window_size=_window(window_size_left, window_size_right), num_splits=num_splits or 0,
    )  # fmt: skip
    return out, lse, q.new_zeros(2, dtype=torch.uint64), q.new_zeros((), dtype=torch.uint64), q.new_empty(0)


def _forward_into(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, *args: Any, **options: Any
) -> Tensor:
    result, lse, *_ = _forward(q, k, v, cu_q, *args, **options)
    fill(out.detach(), result, cu_q)
    return lse


def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, cu_q: Tensor | None, cu_k: Tensor | None,
    max_q: int, max_k: int, dropout_p: float, is_causal: bool, *rng_state: Tensor, scale: float | None = None,
    window_size_left: int | None = None, window_size_right: int | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    refuse(dropout_p=dropout_p)
    cu_q, cu_k = (x if x is not None and x.numel() else None for x in (cu_q, cu_k))
    return fa3._flash_attn_backward(
        dout, q, k, v, out, lse, cu_q, cu_k, None, None, max_q, max_k, None, None, None, scale, is_causal,
        _window(window_size_left, window_size_right),
    )[:3]  # fmt: skip


def _forward_heads_first(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False, return_debug_mask: bool = False,
    *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    lengths = q.shape[1], k.shape[1]
    out, lse, *others = _forward(q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, None, None, *lengths, *others


def _backward_heads_first(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    gradients = _backward(*(x.transpose(1, 2) for x in args[:5]), *args[5:], **options)
    return tuple(x.transpose(1, 2) for x in gradients)


KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _forward_heads_first,
    "_scaled_dot_product_flash_attention_backward": _backward_heads_first,
}
