"""PyTorch's operators for one dense piece of attention, behind one signature.

Tensors are (batch, token, head, channel), and every query sees some key. A piece has an additive bias, or PyTorch's
top-left causal mask, or neither.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

aten = torch.ops.aten
# Values of the efficient operator's custom_mask_type.
NO_MASK, TOP_LEFT, BOTTOM_RIGHT = range(3)
LSE_ALIGNMENT = 32  # on NVIDIA, the efficient operator pads the LSE's rows to this with +inf
_CPU_HAS_GQA = torch.__version__ >= "2.13"  # the oldest release checked; 2.6 would read past the last head

Inputs = tuple[Tensor, Tensor, Tensor]


class Operator(Protocol):
    def forward(self, inputs: Inputs, bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Any]: ...

    def backward(
        self, inputs: Inputs, bias: Tensor | None, causal: bool, scale: float, out: Tensor, lse: Tensor, dout: Tensor
    ) -> Inputs: ...


class CpuOperator:
    def forward(self, inputs: Inputs, bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        q, k, v = inputs if _CPU_HAS_GQA else without_groups(inputs)
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu.default(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), 0.0, causal, attn_mask=bias, scale=scale
        )
        return out.transpose(1, 2), lse

    def backward(
        self, inputs: Inputs, bias: Tensor | None, causal: bool, scale: float, out: Tensor, lse: Tensor, dout: Tensor
    ) -> Inputs:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *_swapped(dout, *without_groups(inputs), out), lse, 0.0, causal, attn_mask=bias, scale=scale
        )
        return _swapped(*grads)


@dataclass(frozen=True)
class EfficientOperator:
    """The memory-efficient kernel of CUDA and ROCm."""

    deterministic: bool

    def forward(self, inputs: Inputs, bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        mask_type = TOP_LEFT if causal else NO_MASK
        out, lse, *_ = aten._efficient_attention_forward.default(
            *without_groups(inputs), bias, None, None, None, None, 0.0, mask_type, True, scale=scale
        )
        return out, lse[..., : out.shape[1]]

    def backward(
        self, inputs: Inputs, bias: Tensor | None, causal: bool, scale: float, out: Tensor, lse: Tensor, dout: Tensor
    ) -> Inputs:
        no_seed = torch.empty((), dtype=torch.int64, device=lse.device)
        grads = aten._efficient_attention_backward.default(
            dout, *without_groups(inputs), bias, out.contiguous(), None, None, out.shape[1], inputs[1].shape[1],
            padded_lse(lse), 0.0, no_seed, no_seed, TOP_LEFT if causal else NO_MASK, False,
            scale=scale, num_splits_key=1 if self.deterministic else None,
        )  # fmt: skip
        return grads[:3]


class PublicOperator:
    """Whatever the device offers behind `scaled_dot_product_attention`, which does not return the LSE."""

    def forward(self, inputs: Inputs, bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, None]:
        q, k, v = _swapped(*without_groups(inputs))
        out = scaled_dot_product_attention(q.contiguous(), k, v, attn_mask=bias, is_causal=causal, scale=scale)
        return out.transpose(1, 2), None

    def backward(self, *arguments: Any) -> Inputs:
        raise NotImplementedError("scaled_dot_product_attention has no backward pass from a saved LSE")


def padded_lse(lse: Tensor) -> Tensor:
    """An LSE as the efficient operator's forward pass lays it out."""
    return pad(lse, (0, 0 if torch.version.hip else -lse.shape[-1] % LSE_ALIGNMENT), value=torch.inf).contiguous()


def without_groups(inputs: Inputs) -> Inputs:
    """With a head of K and V for each query head, for operators without GQA."""
    q, k, v = inputs
    group = q.shape[-2] // k.shape[-2]
    return inputs if group == 1 else (q, k.repeat_interleave(group, -2), v.repeat_interleave(group, -2))


def _swapped(*tensors: Tensor) -> Any:
    return tuple(x.transpose(1, 2) for x in tensors)
