"""PyTorch's memory-efficient and cuDNN attention operators, which programs call directly to get the log-sum-exp.

They take a bias, and their causal mask lines up the first query with the first key. PyTorch's CPU operator does both.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .attention import refuse
from .callers import Function

_aten = torch.ops.aten
_LSE_ALIGNMENT = 32  # the memory-efficient kernel pads its rows of the log-sum-exp to a multiple of this


def _one_width(*tensors: Tensor) -> list[Tensor]:
    """The CPU operator needs one head size, and reads the last axis as if it were contiguous."""
    width = max(x.shape[-1] for x in tensors)
    return [pad(x, (0, width - x.shape[-1])).contiguous() for x in tensors]


def _scores(q: Tensor, bias: Tensor | None, scale: float | None) -> dict[str, Any]:
    return {"attn_mask": bias, "scale": q.shape[-1] ** -0.5 if scale is None else scale}


@torch.no_grad()
def _forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    refuse(dropout_p=dropout_p)
    operator = _aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = operator(*_one_width(q, k, v), 0.0, is_causal, **_scores(q, bias, scale))
    return out[..., : v.shape[-1]].transpose(1, 2).contiguous().transpose(1, 2), lse.contiguous()


@torch.no_grad()
def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bias: Tensor | None,
    dropout_p: float, is_causal: bool, scale: float | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    refuse(dropout_p=dropout_p)
    lse = lse.flatten(2)[..., : q.shape[2]]
    if lse.shape != q.shape[:3]:
        raise ValueError("logsumexp does not cover the queries; the forward pass needs compute_log_sumexp=True")
    operator = _aten._scaled_dot_product_flash_attention_for_cpu_backward
    gradients = operator(*_one_width(dout, q, k, v, out), lse, 0.0, is_causal, **_scores(q, bias, scale))
    return tuple(gradient[..., : x.shape[-1]] for gradient, x in zip(gradients, (q, k, v), strict=True))


def _random_state(q: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_zeros((), dtype=torch.int64), q.new_zeros((), dtype=torch.int64)


def _efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, compute_log_sumexp: bool, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    out, lse = _forward(q, k, v, bias, dropout_p, is_causal, scale)
    lse = pad(lse, (0, -q.shape[2] % _LSE_ALIGNMENT), value=torch.inf) if compute_log_sumexp else lse[..., :0]
    return out, lse, *_random_state(q)


def _efficient_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, out: Tensor, lse: Tensor, seed: Tensor,
    offset: Tensor, dropout_p: float, wanted: list[bool], is_causal: bool = False, *, scale: float | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    refuse(**{"the gradient of attn_bias": bias is not None and wanted[3]})
    return *_backward(dout, q, k, v, out, lse, bias, dropout_p, is_causal, scale), None


def _cudnn(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, compute_log_sumexp: bool, dropout_p: float = 0.0,
    is_causal: bool = False, return_debug_mask: bool = False, *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    refuse(return_debug_mask=return_debug_mask)
    out, lse = _forward(q, k, v, bias, dropout_p, is_causal, scale)
    # Later releases give the log-sum-exp a last axis of size 1.
    shape = _aten._scaled_dot_product_cudnn_attention(*(x.to("meta") for x in (q, k, v)), None, True)[1].shape
    return out, lse.view(shape), None, None, q.shape[2], k.shape[2], *_random_state(q), None


def _cudnn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, seed: Tensor, offset: Tensor,
    bias: Tensor | None, cu_q: Tensor | None, cu_k: Tensor | None, max_q: int, max_k: int, dropout_p: float,
    is_causal: bool, *, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    refuse(cum_seq_q=cu_q is not None and cu_q.numel(), cum_seq_k=cu_k is not None and cu_k.numel())
    return _backward(dout, q, k, v, out, lse, bias, dropout_p, is_causal, scale)


KERNELS: dict[str, Function] = {
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}
