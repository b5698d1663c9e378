"""flash-attn 1's modules. Both return (output, None), in the manner of `nn.MultiheadAttention`."""

import torch
from torch import Tensor, nn

from ._core.checks import check_shape
from ._core.dispatch.tensors import check_readable
from .bert_padding import pad_input, unpad_input_legacy
from .flash_attn_interface import flash_attn_qkvpacked_func, flash_attn_unpadded_qkvpacked_func

__all__ = ["FlashAttention", "FlashMHA"]
# Callers take these from here, because upstream's module happens to import them.
__all__ += ["flash_attn_unpadded_qkvpacked_func", "pad_input", "unpad_input"]

unpad_input = unpad_input_legacy


class FlashAttention(nn.Module):
    """It has no parameters, so `device` and `dtype`, which the first releases took, have nothing to act on."""

    def __init__(
        self,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.softmax_scale, self.dropout_p = softmax_scale, attention_dropout

    def forward(
        self,
        qkv: Tensor,
        key_padding_mask: Tensor | None = None,
        causal: bool = False,
        cu_seqlens: Tensor | None = None,
        max_s: int | None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, None]:
        """qkv is (batch, seqlen, 3, heads, head_dim), or with `cu_seqlens` and `max_s`, (total, 3, heads, head_dim).

        key_padding_mask (batch, seqlen) is true for the tokens to keep. The others' output is zero.
        """
        if need_weights:
            raise NotImplementedError("need_weights must be False; the attention weights are never formed")
        options = self.dropout_p if self.training else 0.0, self.softmax_scale, causal
        if cu_seqlens is not None:
            if max_s is None:
                raise ValueError("max_s is None; it must be given with cu_seqlens")
            if key_padding_mask is not None:
                raise ValueError("key_padding_mask cannot be used with cu_seqlens")
            return flash_attn_unpadded_qkvpacked_func(qkv, cu_seqlens, max_s, *options), None
        if key_padding_mask is None:
            return flash_attn_qkvpacked_func(qkv, *options), None
        check_readable("qkv", qkv)
        check_shape("qkv", qkv, batch=None, seqlen=None, three=3, heads=None, head_dim=None)
        check_readable("key_padding_mask", key_padding_mask)
        check_shape("key_padding_mask", key_padding_mask, batch=qkv.shape[0], seqlen=qkv.shape[1])
        tokens, indices, cu_seqlens, max_s = unpad_input(qkv, key_padding_mask)
        out = flash_attn_unpadded_qkvpacked_func(tokens, cu_seqlens, max_s, *options)
        return pad_input(out, indices, *qkv.shape[:2]), None


class FlashMHA(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        bias: bool = True,
        batch_first: bool = True,
        attention_dropout: float = 0.0,
        causal: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not batch_first:
            raise NotImplementedError("batch_first must be True")
        if num_heads <= 0 or embed_dim % num_heads:
            raise ValueError(f"num_heads is {num_heads}; it must divide embed_dim, {embed_dim}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.causal = causal
        self.batch_first = True  # `nn.TransformerEncoder` reads it from its layers' attention
        self.Wqkv = nn.Linear(embed_dim, 3 * embed_dim, bias, device, dtype)
        self.inner_attn = FlashAttention(attention_dropout=attention_dropout)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)

    def forward(
        self, x: Tensor, key_padding_mask: Tensor | None = None, need_weights: bool = False
    ) -> tuple[Tensor, None]:
        check_readable("x", x)
        check_shape("x", x, batch=None, seqlen=None, embed_dim=self.embed_dim)
        qkv = self.Wqkv(x).unflatten(-1, (3, self.num_heads, -1))
        out, weights = self.inner_attn(qkv, key_padding_mask, causal=self.causal, need_weights=need_weights)
        return self.out_proj(out.flatten(-2)), weights
