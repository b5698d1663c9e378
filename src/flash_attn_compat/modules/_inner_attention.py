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
        return flash_attn_qkvpacked_func(qkv, **_masked(self._options(causal), key_padding_mask, qkv=qkv))


class CrossAttention(_Attention):
    _queries_are_keys = False  # as in MHA with grouped heads. Padding then shifts no query

    def forward(
        self, q: Tensor, kv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        """kv is (batch, seqlen_k, 2, heads_k, head_dim). If causal, the last query lines up with the last kept key."""
        options = _masked(self._options(causal), key_padding_mask, not self._queries_are_keys, q=q, kv=kv)
        return flash_attn_kvpacked_func(q, kv, **options)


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
    options: dict[str, Any], key_padding_mask: Tensor | None, ends_at_last_kept: bool = False, **inputs: Tensor
) -> dict[str, Any]:
    """The options with the mask. As upstream's, a query that would see no key sees those that are hidden only once."""
    if key_padding_mask is None:
        return options
    for name, x in inputs.items():
        check_tensor(name, x)
        packed = {} if name == "q" else {"parts": None}
        check_shape(name, x, batch=None, seqlen=None, **packed, heads=None, head_dim=None)
    shapes = [x.shape for x in inputs.values()]
    (batch, seqlen_q), seqlen_k = shapes[0][:2], shapes[-1][1]
    check_tensor("key_padding_mask", key_padding_mask)
    check_shape("key_padding_mask", key_padding_mask, batch=batch, seqlen_k=seqlen_k)
    kept = key_padding_mask.bool()[:, None, None, :]
    allowed = torch.ones_like(kept)
    if options["causal"]:
        end = kept.sum(-1, keepdim=True) if ends_at_last_kept else seqlen_k
        diagonal = torch.arange(-seqlen_q, 0, device=kept.device)[:, None] + end
        allowed = torch.arange(seqlen_k, device=kept.device) <= diagonal
    visible = kept & allowed
    return options | {"causal": False, "attn_mask": visible | (~visible.any(-1, keepdim=True) & (kept | allowed))}
