"""PyTorch's operators for one dense piece of attention, behind one signature.

Tensors are (batch, token, head, channel), and every query sees some key. A piece has an additive bias, or PyTorch's
top-left causal mask, or neither. An operator is looked up only when it is used, because any release may rename it.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ..common.sdpa import CUDNN_OPERATORS, has_operators
from .operands import Inputs, without_groups

aten = torch.ops.aten
# Values of the efficient operator's custom_mask_type.
NO_MASK, TOP_LEFT, BOTTOM_RIGHT = range(3)
LSE_ALIGNMENT = 32  # on NVIDIA, the efficient operator pads the LSE's rows to this with +inf


class Scores(NamedTuple):
    scale: float
    causal: bool = False
    bias: Tensor | None = None
    with_lse: bool = True  # an operator may return it anyway
    sinks: Tensor | None = None  # only for an operator that takes them


class Operator:
    title: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()  # under torch.ops.aten
    has_lse: ClassVar[bool] = True
    is_fused: ClassVar[bool] = True  # whether it is known never to hold a piece's scores in memory
    takes_sinks: ClassVar[bool] = False  # as a bias for each head. Otherwise they are applied through the LSE

    @classmethod
    def exists(cls) -> bool:
        return has_operators(*cls.needs)

    @property
    def takes_groups(self) -> bool:
        return True

    def forward(self, inputs: Inputs, scores: Scores) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def backward(self, inputs: Inputs, scores: Scores, out: Tensor, lse: Tensor, dout: Tensor) -> Inputs:
        """The gradients of K and V may have a head for each query head."""
        raise NotImplementedError


class Cpu(Operator):
    title = "flash"
    needs = "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"

    @property
    def takes_groups(self) -> bool:
        return torch.__version__ >= "2.13"  # the oldest release checked; 2.6 would read past the last head

    def forward(self, inputs: Inputs, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *_swapped(*(inputs if self.takes_groups else without_groups(inputs))),
            is_causal=scores.causal, attn_mask=scores.bias, scale=scores.scale,
        )  # fmt: skip
        return out.transpose(1, 2), lse

    def backward(self, inputs: Inputs, scores: Scores, out: Tensor, lse: Tensor, dout: Tensor) -> Inputs:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_swapped(dout, *without_groups(inputs), out), lse,
            dropout_p=0.0, is_causal=scores.causal, attn_mask=scores.bias, scale=scores.scale,
        )  # fmt: skip
        return _swapped(*grads)


@dataclass(frozen=True)
class Efficient(Operator):
    """The memory-efficient kernel of CUDA and ROCm."""

    title = "efficient"
    needs = "_efficient_attention_forward", "_efficient_attention_backward"
    deterministic: bool = False

    @property
    def takes_groups(self) -> bool:
        return False

    def forward(self, inputs: Inputs, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._efficient_attention_forward(
            *without_groups(inputs), bias=scores.bias, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
            max_seqlen_k=None, dropout_p=0.0, custom_mask_type=TOP_LEFT if scores.causal else NO_MASK,
            compute_log_sumexp=True, scale=scores.scale,
        )  # fmt: skip
        return out, _from_operator(lse[..., : out.shape[1]])

    def backward(self, inputs: Inputs, scores: Scores, out: Tensor, lse: Tensor, dout: Tensor) -> Inputs:
        grads = aten._efficient_attention_backward(
            dout, *without_groups(inputs), bias=scores.bias, out=out.contiguous(), cu_seqlens_q=None,
            cu_seqlens_k=None, max_seqlen_q=out.shape[1], max_seqlen_k=inputs[1].shape[1],
            logsumexp=padded_lse(_for_operator(lse)), **_no_dropout(lse), bias_requires_grad=False,
            custom_mask_type=TOP_LEFT if scores.causal else NO_MASK, scale=scores.scale,
            num_splits_key=1 if self.deterministic else None,
        )  # fmt: skip
        return grads[:3]


@dataclass(frozen=True)
class Flash(Operator):
    """SDPA's flash kernel on ROCm and XPU. It takes no bias."""

    title = "flash"
    needs = "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"
    contiguous: bool  # XPU's takes no other strides

    def forward(self, inputs: Inputs, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(
            *self._operands(*inputs), is_causal=scores.causal, scale=scores.scale
        )
        return out.transpose(1, 2), _from_operator(lse)

    def backward(self, inputs: Inputs, scores: Scores, out: Tensor, lse: Tensor, dout: Tensor) -> Inputs:
        grads = aten._scaled_dot_product_flash_attention_backward(
            *self._operands(dout, *inputs, out), logsumexp=_for_operator(lse).contiguous(), **_dense(inputs),
            **_no_dropout(lse), is_causal=scores.causal, scale=scores.scale,
        )  # fmt: skip
        return _swapped(*grads)

    def _operands(self, *tensors: Tensor) -> Any:
        return _swapped(*(x.contiguous() if self.contiguous else x for x in tensors))


class Cudnn(Operator):
    """For the calls that SDPA gives it, which have no bias."""

    title = "cuDNN"
    needs = CUDNN_OPERATORS

    def forward(self, inputs: Inputs, scores: Scores) -> tuple[Tensor, Tensor | None]:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *_swapped(*inputs), attn_bias=None, compute_log_sumexp=scores.with_lse, is_causal=scores.causal,
            scale=scores.scale,
        )  # fmt: skip
        return out.transpose(1, 2), lse.squeeze(-1) if scores.with_lse else None

    def backward(self, inputs: Inputs, scores: Scores, out: Tensor, lse: Tensor, dout: Tensor) -> Inputs:
        # PyTorch caches its graph by the strides of q, k and v alone, and SDPA lays out `out` and `dout` as q.
        q, k, v = inputs
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *_swapped(dout.contiguous(), q.contiguous(), k, v, out.contiguous()), logsumexp=lse.contiguous()[..., None],
            attn_bias=None, **_dense(inputs), **_no_dropout(lse), is_causal=scores.causal, scale=scores.scale,
        )  # fmt: skip
        return _swapped(*grads)


@dataclass(frozen=True)
class Public(Operator):
    """Whatever the device offers behind `scaled_dot_product_attention`."""

    title = "SDPA"
    has_lse = is_fused = False
    has_kernel: bool  # whether the device is known to have one for plain calls

    @property
    def takes_groups(self) -> bool:
        return self.has_kernel

    def forward(self, inputs: Inputs, scores: Scores) -> tuple[Tensor, None]:
        q, k, v = _swapped(*(inputs if self.has_kernel else without_groups(inputs)))
        out = scaled_dot_product_attention(
            q if self.has_kernel else q.contiguous(), k, v,
            attn_mask=scores.bias, is_causal=scores.causal, scale=scores.scale, enable_gqa=q.shape[1] != k.shape[1],
        )  # fmt: skip
        return out.transpose(1, 2), None


def padded_lse(lse: Tensor) -> Tensor:
    """An LSE as the efficient operator's forward pass lays it out."""
    return pad(lse, (0, 0 if torch.version.hip else -lse.shape[-1] % LSE_ALIGNMENT), value=torch.inf).contiguous()


@cache
def lse_is_in_base_2(device: torch.device) -> bool:
    """So it is on ROCm before AOTriton 0.11. Builds of torch 2.8 exist with either, so one tiny call settles it."""
    if not torch.version.hip or torch.__version__ >= "2.9":
        return False
    x = torch.zeros(1, 16, 1, 64, dtype=torch.float16, device=device)
    lse = aten._efficient_attention_forward(x, x, x, None, None, None, None, None, 0.0, NO_MASK, True, scale=1.0)[1]
    return round(lse[0, 0, 0].item()) == math.log2(16)


def _from_operator(lse: Tensor) -> Tensor:
    return lse * math.log(2) if lse_is_in_base_2(lse.device) else lse


def _for_operator(lse: Tensor) -> Tensor:
    return lse / math.log(2) if lse_is_in_base_2(lse.device) else lse


def _dense(inputs: Inputs) -> dict[str, Any]:
    return {"cum_seq_q": None, "cum_seq_k": None, "max_q": inputs[0].shape[1], "max_k": inputs[1].shape[1]}


def _no_dropout(like: Tensor) -> dict[str, Any]:
    unread = like.new_empty((), dtype=torch.int64)
    return {"dropout_p": 0.0, "philox_seed": unread, "philox_offset": unread}


def _swapped(*tensors: Tensor) -> Any:
    return tuple(x.transpose(1, 2) for x in tensors)
