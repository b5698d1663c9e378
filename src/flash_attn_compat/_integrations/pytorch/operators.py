"""Our kernels for PyTorch's CPU operators. Each returns None for a call that is to stay with PyTorch."""

import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import linear

from ..._backends.cpu.attention import BACKEND as CPU
from ..._core.dispatch.router import current_pin
from ..._core.dispatch.tensors import PLAIN, runs_eagerly
from ...flash_attn_interface import flash_attn_func, flash_attn_varlen_func
from ...pytorch._heads_first import attend, backward_pass, forward_pass, laid_out_like

_PASSING_THROUGH = ("torch._ops", "torch._dynamo.eval_frame", __package__, __name__)
_WANT_PYTORCH = ("flash_attn_compat._backends.", "flash_attn_compat._tools.")


def _is_ours(*tensors: Tensor | None) -> bool:
    """Whether the call would run on our CPU kernel."""
    given = [x for x in tensors if x is not None]
    return (
        runs_eagerly(given)
        and all(x.is_cpu for x in given)
        and given[0].dtype in CPU.dtypes
        and not CPU.unavailable()
        and current_pin(None) in ("", CPU.name)
        and not _caller().startswith(_WANT_PYTORCH)
    )


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _PASSING_THROUGH:
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))


def _pays(query: Tensor, key: Tensor) -> bool:
    """Whether we are the faster, as measured. PyTorch has a shorter way to its kernel, and good products in fp32."""
    if type(query) not in PLAIN or type(key) not in PLAIN or key.dim() < 2:  # symbolic sizes must not be compared
        return False
    keys = key.size(-2)
    products = query.numel() * keys
    if query.dtype is not torch.float32:
        return products >= 2**16
    return products >= 2**20 and keys > 1 and products >= max(2, 64 // keys) * key.numel()  # queries for each key


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor | None:  # fmt: skip
    if not (_pays(query, key) and _is_ours(query, key, value, attn_mask) and torch.backends.cuda.flash_sdp_enabled()):
        return None
    if min(query.dim(), key.dim(), value.dim()) < 2 + enable_gqa or not (key.numel() and value.numel()):
        return None
    if attn_mask is not None and (
        is_causal  # which only some releases allow, and those come back through the fused operator
        or not 2 <= attn_mask.dim() <= query.dim()
        or attn_mask.dtype not in (torch.bool, torch.float32, query.dtype)
    ):
        return None
    with suppress(TypeError, ValueError):  # from our checks. PyTorch serves the call, or raises an error of its own
        out = attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if out.is_contiguous() and query.is_contiguous() and not out.requires_grad:  # as either kernel leaves it
            return out
        call = query, key, value, attn_mask, dropout_p, is_causal
        if torch.ops.aten._fused_sdp_choice(*call, enable_gqa=enable_gqa) == SDPBackend.FLASH_ATTENTION.value:
            return laid_out_like(out, query)
        # The unfused kernel does not keep its output for the backward pass, so programs may write to it.
        return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
    return None


def _is_fused_call(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, mask: Tensor | None) -> bool:
    """One that is ours, and that PyTorch's fused CPU operator accepts."""
    return (
        _pays(q, k)
        and _is_ours(q, k, v, mask)
        and not dropout_p
        and q.dim() == k.dim() == v.dim() == 4
        and q.shape[3] == v.shape[3]
        and (mask is None or (mask.dim() in (2, 4) and mask.dtype in (torch.float32, q.dtype)))
    )


def _forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False, *,
    attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:  # fmt: skip
    if _is_fused_call(q, k, v, dropout_p, attn_mask):
        with suppress(TypeError, ValueError):
            out, lse = forward_pass(q, k, v, attn_mask, is_causal, scale)
            return laid_out_like(out, q), lse.mT.contiguous().mT
    return None


def _backward(
    dout: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dropout_p: float, is_causal: bool,
    *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, ...] | None:  # fmt: skip
    if dout is not None and _is_fused_call(q, k, v, dropout_p, attn_mask):
        with suppress(TypeError, ValueError):
            return backward_pass(dout, q, k, v, out, lse, attn_mask, is_causal, scale)
    return None


@torch.no_grad()
def _multi_head(
    x: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weight: Tensor, bias: Tensor, out_weight: Tensor,
    out_bias: Tensor, mask: Tensor | None = None, need_weights: bool = True, average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None] | None:  # fmt: skip
    """The modules bring only self-attention here. Any mask hides the keys at which it is not 0."""
    if need_weights or not (x is key is value) or x.dim() != 3 or not x.is_cpu or (x.is_nested and mask is not None):
        return None
    longest = max(x.unbind(), key=len) if x.is_nested else x
    if not (_pays(longest, longest) and _is_ours(x, weight, mask)):
        return None
    if x.size(2) != width or width % heads or weight.shape != (3 * width, width) or weight.dtype != x.dtype:
        return None
    if mask is not None:
        batch, tokens, _ = x.shape
        if mask.shape != ((batch, tokens) if mask_type == 1 else (batch, heads, tokens, tokens)):
            return None
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())] == 0
        mask = mask[:, None, None] if mask_type == 1 else mask
    projected = linear(torch.cat(x.unbind()) if x.is_nested else x, weight, bias)
    q, k, v = rearrange(projected, "... (part head d) -> part ... head d", part=3, head=heads)
    if not x.is_nested:
        return linear(flash_attn_func(q, k, v, attn_mask=mask).flatten(2), out_weight, out_bias), None
    lengths = [len(sequence) for sequence in x.unbind()]
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=x.device)
    out = flash_attn_varlen_func(q, k, v, offsets, offsets, max(lengths), max(lengths))
    return torch.nested.as_nested_tensor(linear(out.flatten(1), out_weight, out_bias).split(lengths)), None


KERNELS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _sdpa,
    "_scaled_dot_product_flash_attention_for_cpu": _forward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _backward,
    "_native_multi_head_attention": _multi_head,
}
