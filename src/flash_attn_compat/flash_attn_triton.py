"""Attention with an additive bias, under the names of upstream's Triton kernel. Nothing here needs Triton."""

from torch import Tensor

from ._core.attention.arguments import make_request
from ._core.attention.op import ATTENTION
from ._core.checks import check_shape, flag
from ._core.dispatch.tensors import check_readable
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
    if bias is not None:
        check_readable("bias", bias)
        check_shape("bias", bias, batch=(1, batch), heads=(1, heads), seqlen_q=(1, seqlen_q), seqlen_k=seqlen_k)
    window = None
    if flag("causal", causal):  # no query sees the keys after the last query's, and the rest is a window
        window = -1, max(seqlen_q - seqlen_k, 0)
        k, v, bias = k[:, :seqlen_q], v[:, :seqlen_q], None if bias is None else bias[..., :seqlen_q]
    request = make_request(q, k, v, 0.0, softmax_scale, False, window, attn_bias=bias, dialect="triton")
    return ATTENTION.run(request).out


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
