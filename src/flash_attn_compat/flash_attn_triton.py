"""Attention with an additive bias, under the names of upstream's Triton kernel. Nothing here needs Triton."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from . import flash_attn_interface
from ._core.checks import FLOATS, check_device, check_dtype, check_shape, flag, number
from ._core.dispatch.tensors import autocast_dtype, autocast_to, check_readable
from ._core.mirror.autograd_function import AttentionFunction

__all__ = [
    "FlashAttnFunc",
    "FlashAttnKVPackedFunc",
    "FlashAttnQKVPackedFunc",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """Attention of q (batch, seqlen_q, heads, head_dim) over k and v (batch, seqlen_k, heads, head_dim).

    `bias` is added to the scaled scores, and broadcasts to (batch, heads, seqlen_q, seqlen_k). As in flash-attn 1,
    the causal mask lines up the first query with the first key.
    """
    for name, tensor in ("q", q), ("k", k), ("v", v):
        check_readable(name, tensor)
    check_shape("q", q, batch=None, seqlen=None, heads=None, head_dim=None)
    batch, seqlen_q, heads, head_dim = q.shape
    check_shape("k", k, batch=batch, seqlen=None, heads=heads, head_dim=head_dim)
    seqlen_k = k.shape[1]
    check_shape("v", v, batch=batch, seqlen=seqlen_k, heads=heads, head_dim=None)
    causal = flag("causal", causal)
    if bias is None and (not causal or seqlen_q == seqlen_k):
        return flash_attn_interface.flash_attn_func(q, k, v, softmax_scale=softmax_scale, causal=causal)

    for name, tensor in ("q", q), ("k", k), ("v", v):
        check_dtype(name, tensor, FLOATS)
        check_device(name, tensor, q.device)
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = autocast_to(dtype, "q", q), autocast_to(dtype, "k", k), autocast_to(dtype, "v", v)
    scale = None if softmax_scale is None else number("softmax_scale", softmax_scale)
    if scale is not None and scale <= 0:  # PyTorch's causal kernel scales the masked scores too, which gives NaN
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    dtype = q.dtype
    if bias is not None:
        check_readable("bias", bias)
        check_dtype("bias", bias, FLOATS)
        check_device("bias", bias, q.device)
        check_shape("bias", bias, batch=(1, batch), heads=(1, heads), seqlen_q=(1, seqlen_q), seqlen_k=seqlen_k)
        dtype = torch.promote_types(dtype, bias.dtype)  # half precision is too coarse for a bias such as ALiBi's
        bias = bias.to(dtype)
        if causal:
            bias = bias + bias.new_full((seqlen_q, seqlen_k), -torch.inf).triu(1)
    query, key, value = (x.transpose(1, 2).to(dtype) for x in (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        out = scaled_dot_product_attention(query, key, value, bias, is_causal=causal and bias is None, scale=scale)
    return out.transpose(1, 2).to(q.dtype).contiguous()


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, bias: Tensor | None = None, causal: bool = False, softmax_scale: float | None = None
) -> Tensor:
    check_readable("kv", kv)
    check_shape("kv", kv, batch=None, seqlen=None, two=2, heads=None, head_dim=None)
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)


def flash_attn_qkvpacked_func(
    qkv: Tensor, bias: Tensor | None = None, causal: bool = False, softmax_scale: float | None = None
) -> Tensor:
    check_readable("qkv", qkv)
    check_shape("qkv", qkv, batch=None, seqlen=None, three=3, heads=None, head_dim=None)
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)


class FlashAttnFunc(AttentionFunction):
    apply = staticmethod(flash_attn_func)


class FlashAttnKVPackedFunc(AttentionFunction):
    apply = staticmethod(flash_attn_kvpacked_func)


class FlashAttnQKVPackedFunc(AttentionFunction):
    apply = staticmethod(flash_attn_qkvpacked_func)
