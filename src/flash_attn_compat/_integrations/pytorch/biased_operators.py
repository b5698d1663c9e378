"""PyTorch's memory-efficient and cuDNN attention operators, which programs call directly to get the log-sum-exp.

They take a bias, and their causal mask lines up the first query with the first key.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...pytorch._heads_first import backward_pass, forward_pass
from .flash_operators import refuse

_LSE_ALIGNMENT = 32  # the memory-efficient kernel pads its rows of the log-sum-exp to a multiple of this


def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dropout_p: float, *options: Any
) -> tuple[Tensor, ...]:
    refuse(dropout_p=dropout_p)
    lse = lse.flatten(2)[..., : q.shape[2]]
    if lse.shape != q.shape[:3]:
        raise ValueError("logsumexp does not cover the queries; the forward pass needs compute_log_sumexp=True")
    return backward_pass(dout, q, k, v, out, lse, *options)


def _random_state(q: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_zeros((), dtype=torch.int64), q.new_zeros((), dtype=torch.int64)


def _efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, compute_log_sumexp: bool, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    refuse(dropout_p=dropout_p)
    out, lse = forward_pass(q, k, v, bias, is_causal, scale)
    lse = pad(lse, (0, -q.shape[2] % _LSE_ALIGNMENT), value=torch.inf) if compute_log_sumexp else lse[..., :0]
    return out, lse, *_random_state(q)


def _efficient_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, out: Tensor, lse: Tensor, seed: Tensor,
    offset: Tensor, dropout_p: float, wanted: list[bool], is_causal: bool = False, *, scale: float | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    gradients = _backward(dout, q, k, v, out, lse, dropout_p, bias, is_causal, scale, bias is not None and wanted[3])
    return (*gradients, None)[:4]


def _cudnn(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, compute_log_sumexp: bool, dropout_p: float = 0.0,
    is_causal: bool = False, return_debug_mask: bool = False, *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    refuse(dropout_p=dropout_p, return_debug_mask=return_debug_mask)
    out, lse = forward_pass(q, k, v, bias, is_causal, scale)
    # Later releases give the log-sum-exp a last axis of size 1.
    shape = torch.ops.aten._scaled_dot_product_cudnn_attention(*(x.to("meta") for x in (q, k, v)), None, True)[1].shape
    return out, lse.view(shape), None, None, q.shape[2], k.shape[2], *_random_state(q), None


def _cudnn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, seed: Tensor, offset: Tensor,
    bias: Tensor | None, cu_q: Tensor | None, cu_k: Tensor | None, max_q: int, max_k: int, dropout_p: float,
    is_causal: bool, *, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    refuse(cum_seq_q=cu_q is not None and cu_q.numel(), cum_seq_k=cu_k is not None and cu_k.numel())
    return _backward(dout, q, k, v, out, lse, dropout_p, bias, is_causal, scale)


KERNELS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}
