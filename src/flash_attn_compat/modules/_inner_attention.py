"""Attention as modules without parameters. `modules.mha` exports them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import check_shape, check_tensor
from ..flash_attn_interface import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ..layers._derived_buffers import DerivedBuffers

_MASKED = -10000.0  # upstream's score for a masked key. It is finite, so a row of padding gives no NaN.


class _Attention(nn.Module):
    def __init__(
        self, causal: bool = False, softmax_scale: float | None = None, attention_dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.causal, self.softmax_scale, self.drop = causal, softmax_scale, nn.Dropout(attention_dropout)

    def _options(self, causal: bool | None) -> dict[str, Any]:
        return {
            "dropout_p": self.drop.p if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "causal": self.causal if causal is None else causal,
        }


class SelfAttention(_Attention):
    def forward(self, qkv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None) -> Tensor:
        """qkv is (batch, seqlen, 3, heads, head_dim). key_padding_mask (batch, seqlen) is true for the keys to keep."""
        if key_padding_mask is None:
            return flash_attn_qkvpacked_func(qkv, **self._options(causal))
        check_tensor("qkv", qkv)
        check_shape("qkv", qkv, batch=None, seqlen=None, three=3, heads=None, head_dim=None)
        return _masked(qkv[:, :, 0], qkv[:, :, 1:], key_padding_mask, False, **self._options(causal))


class CrossAttention(_Attention):
    def forward(
        self, q: Tensor, kv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        """kv is (batch, seqlen_k, 2, heads_k, head_dim). If causal, the last query lines up with the last kept key."""
        if key_padding_mask is None:
            return flash_attn_kvpacked_func(q, kv, **self._options(causal))
        check_tensor("q", q)
        check_tensor("kv", kv)
        check_shape("q", q, batch=None, seqlen=None, heads=None, head_dim=None)
        check_shape("kv", kv, batch=len(q), seqlen=None, two=2, heads=None, head_dim=q.shape[3])
        return _masked(q, kv, key_padding_mask, True, **self._options(causal))


class _FlashAttention(_Attention, DerivedBuffers):
    alibi_slopes: Tensor | None
    _derived = ("alibi_slopes",)

    def _configure(self, window_size: tuple[int, int], slopes: Tensor | None, deterministic: bool) -> None:
        self.window_size, self.deterministic = window_size, deterministic
        self.register_buffer("alibi_slopes", slopes, persistent=False)
        self._given_slopes = None if slopes is None or slopes.is_meta else slopes.tolist()

    def _derive(self, name: str, device: torch.device | str | None) -> Tensor:
        if self._given_slopes is None:  # they never had values, and NaN shows if nobody supplies them
            return torch.full_like(getattr(self, name), math.nan, device=device)
        return torch.tensor(self._given_slopes, dtype=torch.float32, device=device)

    def _slopes(self, device: torch.device) -> Tensor | None:
        return None if self.alibi_slopes is None else self._needed("alibi_slopes", device).float()

    def _flash_options(self, causal: bool | None, name: str, x: Tensor) -> dict[str, Any]:
        check_tensor(name, x)
        return self._options(causal) | {
            "window_size": self.window_size,
            "alibi_slopes": self._slopes(x.device),
            "deterministic": self.deterministic,
        }


class FlashSelfAttention(_FlashAttention):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout)
        self._configure(window_size, alibi_slopes, deterministic)

    def forward(
        self, qkv: Tensor, causal: bool | None = None, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None
    ) -> Tensor:
        """qkv is (batch, seqlen, 3, heads, head_dim), or with `cu_seqlens` (total, 3, heads, head_dim)."""
        options = self._flash_options(causal, "qkv", qkv)
        if cu_seqlens is None:
            return flash_attn_qkvpacked_func(qkv, **options)
        return flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, _needed("max_seqlen", max_seqlen), **options)


class FlashCrossAttention(_FlashAttention):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,
        window_size: tuple[int, int] = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout)
        self._configure(window_size, alibi_slopes, deterministic)

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_k: int | None = None,
    ) -> Tensor:
        """kv is (batch, seqlen_k, 2, heads_k, head_dim). With `cu_seqlens`, q and kv have no batch axis."""
        options = self._flash_options(causal, "q", q)
        if cu_seqlens is None and cu_seqlens_k is None:
            return flash_attn_kvpacked_func(q, kv, **options)
        return flash_attn_varlen_kvpacked_func(
            q, kv, _needed("cu_seqlens", cu_seqlens), _needed("cu_seqlens_k", cu_seqlens_k),
            _needed("max_seqlen", max_seqlen), _needed("max_seqlen_k", max_seqlen_k), **options,
        )  # fmt: skip


def _needed(name: str, value: Any) -> Any:
    if value is None:
        raise ValueError(f"{name} is None; it must be given for sequences laid end to end")
    return value


def _masked(
    q: Tensor,
    kv: Tensor,
    key_padding_mask: Tensor,
    ends_at_last_kept: bool,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
) -> Tensor:
    """PyTorch's attention, since the mask may have holes and padded queries still attend."""
    seqlen_q, seqlen_k = q.shape[1], kv.shape[1]
    check_tensor("key_padding_mask", key_padding_mask)
    check_shape("key_padding_mask", key_padding_mask, batch=len(q), seqlen_k=seqlen_k)
    visible = key_padding_mask.bool()[:, None, None, :]
    bias = torch.where(visible, 0.0, _MASKED)
    if causal:
        end = visible.sum(-1, keepdim=True) if ends_at_last_kept else seqlen_k
        diagonal = torch.arange(seqlen_q, device=q.device)[:, None] + end - seqlen_q
        bias = bias + torch.where(torch.arange(seqlen_k, device=q.device) <= diagonal, 0.0, _MASKED)
    k, v = kv.transpose(1, 3).unbind(2)
    out = nn.functional.scaled_dot_product_attention(
        q.transpose(1, 2), k, v, bias.to(q.dtype), dropout_p, scale=softmax_scale, enable_gqa=k.shape[1] != q.shape[2]
    )
    return out.transpose(1, 2)
