"""Multi-head attention with its projections, rotary embedding and KV cache."""

from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._core.checks import check_shape, check_tensor
from .._core.mirror.left_out import TENSOR_PARALLEL, left_out
from ..flash_attn_interface import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from ..layers.rotary import RotaryEmbedding
from ..ops.fused_dense import ColumnParallelLinear, FusedDense, RowParallelLinear
from ..utils.distributed import get_dim_for_local_rank
from ..utils.generation import InferenceParams
from ._inner_attention import CrossAttention, FlashCrossAttention, FlashSelfAttention, SelfAttention

__all__ = [
    "MHA",
    "CrossAttention",
    "FlashCrossAttention",
    "FlashSelfAttention",
    "LinearResidual",
    "ParallelMHA",
    "SelfAttention",
    "get_alibi_slopes",
]
# Callers take these from here, because upstream's module happens to import them.
__all__ += ["ColumnParallelLinear", "FusedDense", "RotaryEmbedding", "RowParallelLinear", "get_dim_for_local_rank"]
__all__ += ["flash_attn_kvpacked_func", "flash_attn_qkvpacked_func", "flash_attn_with_kvcache", "rearrange", "repeat"]
__all__ += ["flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func"]


def get_alibi_slopes(nheads: int) -> list[float]:
    """ALiBi's geometric series for the largest power of two in `nheads`. Further heads fall between its terms."""
    power = 1 << (nheads.bit_length() - 1)
    steps = [*range(1, power + 1), *(head + 0.5 for head in range(nheads - power))]
    return [2 ** (-8 * step / power) for step in steps]


class MHA(nn.Module):
    """Self-attention, or with `cross_attn`, attention to a second sequence.

    `use_flash_attn` decides which arguments are allowed: with it, ALiBi, a window and `cu_seqlens`; without it,
    `key_padding_mask`. `dwconv` adds a causal depthwise convolution after the projections. `return_residual` returns
    (output, x). `fused_bias_fc` changes no result, and is ignored.

    The methods that start with an underscore keep upstream's names, because subclasses call them.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        cross_attn: bool = False,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        dwconv: bool = False,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        fused_bias_fc: bool = False,
        use_flash_attn: bool = False,
        return_residual: bool = False,
        checkpointing: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_heads_kv = num_heads if num_heads_kv is None else num_heads_kv
        if num_heads <= 0 or embed_dim % num_heads:
            raise ValueError(f"num_heads is {num_heads}; it must divide embed_dim, {embed_dim}")
        if num_heads_kv <= 0 or num_heads % num_heads_kv:
            raise ValueError(f"num_heads_kv is {num_heads_kv}; it must divide num_heads, {num_heads}")
        if not use_flash_attn:
            _refuse("use_flash_attn=False", use_alibi=use_alibi, window_size=tuple(window_size) != (-1, -1))
        if cross_attn:
            _refuse("cross_attn", rotary_emb_dim=rotary_emb_dim > 0)
        self.embed_dim, self.num_heads, self.num_heads_kv = embed_dim, num_heads, num_heads_kv
        self.head_dim = embed_dim // num_heads
        self.cross_attn, self.causal, self.layer_idx, self.dwconv = cross_attn, causal, layer_idx, dwconv
        self.rotary_emb_dim, self.use_flash_attn = rotary_emb_dim, use_flash_attn
        self.return_residual, self.checkpointing = return_residual, checkpointing
        if rotary_emb_dim > self.head_dim:
            raise ValueError(f"rotary_emb_dim is {rotary_emb_dim}; it must not exceed the head size, {self.head_dim}")

        # Submodules are made in upstream's order, so that a seed gives the same weights.
        if rotary_emb_dim > 0:
            self.rotary_emb = RotaryEmbedding(
                int(rotary_emb_dim), rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base, device
            )
        kv_dim = 2 * num_heads_kv * self.head_dim
        if cross_attn:
            self.Wq = nn.Linear(embed_dim, embed_dim, qkv_proj_bias, device, dtype)
            self.Wkv = nn.Linear(embed_dim, kv_dim, qkv_proj_bias, device, dtype)
        else:
            self.Wqkv = nn.Linear(embed_dim, embed_dim + kv_dim, qkv_proj_bias, device, dtype)
        if dwconv and self._packs_qkv:
            self.dwconv_qkv = _depthwise(embed_dim + kv_dim, device, dtype)
        elif dwconv:
            self.dwconv_q, self.dwconv_kv = _depthwise(embed_dim, device, dtype), _depthwise(kv_dim, device, dtype)
        options: dict[str, Any] = {"causal": causal, "softmax_scale": softmax_scale, "attention_dropout": dropout}
        if use_flash_attn:
            # Made on the CPU, so that they have values even in a model built on the meta device.
            slopes = torch.tensor(get_alibi_slopes(num_heads), dtype=torch.float32, device="cpu") if use_alibi else None
            options |= {"window_size": window_size, "alibi_slopes": slopes}
        self.inner_attn: Any = (FlashSelfAttention if use_flash_attn else SelfAttention)(**options)
        self.inner_cross_attn: Any = (FlashCrossAttention if use_flash_attn else CrossAttention)(**options)
        self.inner_cross_attn._queries_are_keys = not cross_attn
        self.out_proj = nn.Linear(embed_dim, embed_dim, out_proj_bias, device, dtype)
        for inner in self.inner_attn, self.inner_cross_attn:
            inner.to(self.out_proj.weight.device)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, *, fused_ft_kernel: bool = False
    ) -> Tensor:
        """This layer's entry of `key_value_memory_dict`. `fused_ft_kernel` chose a kernel before 2.2.2."""
        shape = batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim
        return torch.empty(shape, dtype=dtype or self.out_proj.weight.dtype, device=self.out_proj.weight.device)

    def forward(
        self,
        x: Tensor,
        x_kv: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        mixer_subset: Any = None,
        inference_params: InferenceParams | None = None,
        **kwargs: Any,
    ) -> Any:
        """x is (batch, seqlen, embed_dim), or with `cu_seqlens` and `max_seqlen`, (total, embed_dim).

        In cross-attention, `x_kv` gives the keys and values, and `mixer_subset` indexes the tokens of x that are
        queries. With `inference_params`, x continues the cached sequences. Other keywords go to the inner attention.
        """
        self._check(x, x_kv, key_padding_mask, cu_seqlens, mixer_subset, inference_params, kwargs)
        parts = self._project(x, x_kv, mixer_subset)
        if inference_params is not None:
            q, kv = (parts[0][:, :, 0], parts[0][:, :, 1:]) if self._packs_qkv else parts
            context = self._apply_rotary_update_kvcache_attention(q, kv, inference_params)
        else:
            if self.rotary_emb_dim > 0:
                if torch.is_grad_enabled():  # the rotation is in place, and checkpointing may keep the projections
                    parts = tuple(part.clone() for part in parts)
                parts = (self.rotary_emb(*parts),) if self._packs_qkv else self.rotary_emb(*parts)
            if not self.use_flash_attn:
                kwargs["key_padding_mask"] = key_padding_mask
            else:
                kwargs |= {"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}
                if cu_seqlens is not None and x_kv is None and not self._packs_qkv:
                    kwargs = {"cu_seqlens_k": cu_seqlens, "max_seqlen_k": max_seqlen} | kwargs
            inner = self.inner_attn if self._packs_qkv else self.inner_cross_attn
            if self.checkpointing:
                context = checkpoint(inner, *parts, use_reentrant=False, **kwargs)
            else:
                context = inner(*parts, **kwargs)
        out = self.out_proj(context.flatten(-2))
        return (out, x) if self.return_residual else out

    @property
    def _packs_qkv(self) -> bool:
        return not self.cross_attn and self.num_heads_kv == self.num_heads

    def _project(self, x: Tensor, x_kv: Tensor | None, mixer_subset: Any) -> tuple[Tensor, ...]:
        """(qkv,) or (q, kv), with axes for the heads."""
        if self._packs_qkv:
            qkv = _convolve(self.dwconv_qkv, self.Wqkv(x)) if self.dwconv else self.Wqkv(x)
            return (qkv.unflatten(-1, (3, -1, self.head_dim)),)
        if self.cross_attn:
            q, kv = self.Wq(x if mixer_subset is None else x[:, mixer_subset]), self.Wkv(x if x_kv is None else x_kv)
        else:
            q, kv = self.Wqkv(x).tensor_split([self.num_heads * self.head_dim], dim=-1)
        if self.dwconv:
            q, kv = _convolve(self.dwconv_q, q), _convolve(self.dwconv_kv, kv)
        return q.unflatten(-1, (-1, self.head_dim)), kv.unflatten(-1, (2, -1, self.head_dim))

    def _apply_rotary_update_kvcache_attention(self, q: Tensor, kv: Tensor, inference_params: Any) -> Tensor:
        if self.rotary_emb_dim > 0:
            if inference_params.lengths_per_sample is None:
                _check_room(kv, inference_params, inference_params.max_seqlen)
            offsets = _cached_lengths(inference_params, len(q))
            q, kv = self.rotary_emb(q, kv, seqlen_offset=offsets, max_seqlen=inference_params.max_seqlen)
        return self._update_kvcache_attention(q, kv, inference_params)

    def _update_kvcache_attention(self, q: Tensor, kv: Tensor, inference_params: Any) -> Tensor:
        inner = self.inner_cross_attn
        if inference_params.seqlen_offset == 0 or inference_params.lengths_per_sample is None:
            return inner(q, self._update_kv_cache(kv, inference_params))
        cache = _cache(kv, inference_params, self.layer_idx)
        options = {}
        if self.use_flash_attn:
            options = {"window_size": inner.window_size, "alibi_slopes": inner._slopes(q.device)}
        return flash_attn_with_kvcache(
            q, cache[:, :, 0], cache[:, :, 1], kv[:, :, 0], kv[:, :, 1],
            cache_seqlens=_cached_lengths(inference_params, len(q)),
            softmax_scale=inner.softmax_scale, causal=inner.causal, **options,
        )  # fmt: skip

    def _update_kv_cache(self, kv: Tensor, inference_params: Any) -> Tensor:
        return _update_kv_cache(kv, inference_params, self.layer_idx)

    def _check(
        self,
        x: Tensor,
        x_kv: Tensor | None,
        key_padding_mask: Tensor | None,
        cu_seqlens: Tensor | None,
        mixer_subset: Any,
        inference_params: Any,
        others: dict[str, Any],
    ) -> None:
        masked, ragged = key_padding_mask is not None, cu_seqlens is not None
        if not self.cross_attn:
            _refuse("cross_attn=False", x_kv=x_kv is not None, mixer_subset=mixer_subset is not None)
        axes = dict.fromkeys(["total"] if ragged else ["batch", "seqlen"])
        inputs = [("x", x, self.Wq if self.cross_attn else self.Wqkv)]
        for name, tensor, projection in inputs if x_kv is None else [*inputs, ("x_kv", x_kv, self.Wkv)]:
            check_tensor(name, tensor)
            # Callers replace projections, with ones of another width or with adapters.
            check_shape(name, tensor, **axes, embed_dim=getattr(projection, "in_features", None))
        if self.use_flash_attn:
            _refuse("use_flash_attn=True", key_padding_mask=masked)
        else:
            _refuse("use_flash_attn=False", cu_seqlens=ragged)
        if ragged:
            _refuse("cu_seqlens", dwconv=self.dwconv, rotary_emb_dim=self.rotary_emb_dim > 0)
        if inference_params is not None:
            given = {name: value is not None for name, value in others.items()}
            _refuse("inference_params", key_padding_mask=masked, cu_seqlens=ragged, dwconv=self.dwconv, **given)


class LinearResidual(nn.Linear):
    """Returns (output, input). flash-attn had it before 2.8."""

    def forward(self, input: Tensor) -> Any:
        return super().forward(input), input


ParallelMHA = left_out("ParallelMHA", TENSOR_PARALLEL)


def _update_kv_cache(kv: Tensor, inference_params: Any, layer_idx: int | None) -> Tensor:
    """Write kv (batch, seqlen, 2, heads, head_dim) at `seqlen_offset`. Returns the cache up to its end."""
    cache = _cache(kv, inference_params, layer_idx)
    start, end = inference_params.seqlen_offset, inference_params.seqlen_offset + kv.shape[1]
    _check_room(kv, inference_params, cache.shape[1])
    cache[:, start:end] = kv
    return cache[:, :end]


def _cache(kv: Tensor, inference_params: Any, layer_idx: int | None) -> Tensor:
    """This batch's rows of the layer's cache, which is made on first use."""
    if layer_idx is None:
        raise ValueError("layer_idx is None; it must be given to the constructor, as it names the layer's KV cache")
    caches, first = inference_params.key_value_memory_dict, inference_params.batch_size_offset
    if layer_idx not in caches:
        caches[layer_idx] = kv.new_empty(inference_params.max_batch_size, inference_params.max_seqlen, *kv.shape[2:])
    if first + len(kv) > len(caches[layer_idx]):
        raise ValueError(
            f"inference_params has a max_batch_size of {len(caches[layer_idx])}; this call needs {first + len(kv)}"
        )
    return caches[layer_idx][first : first + len(kv)]


def _check_room(kv: Tensor, inference_params: Any, capacity: int) -> None:
    if (end := inference_params.seqlen_offset + kv.shape[1]) > capacity:
        raise ValueError(f"inference_params has a max_seqlen of {capacity}; this call needs {end}")


def _cached_lengths(inference_params: Any, batch: int) -> int | Tensor:
    lengths, first = inference_params.lengths_per_sample, inference_params.batch_size_offset
    return inference_params.seqlen_offset if lengths is None else lengths[first : first + batch]


def _depthwise(channels: int, device: torch.device | str | None, dtype: torch.dtype | None) -> nn.Conv1d:
    return nn.Conv1d(channels, channels, kernel_size=3, padding=2, groups=channels, device=device, dtype=dtype)


def _convolve(convolution: nn.Module, x: Tensor) -> Tensor:
    """Along the tokens of x (batch, seqlen, channels). Dropping the overhang at the end makes it causal."""
    return convolution(x.mT).mT[:, : x.shape[1]].contiguous()


def _refuse(setting: str, **used: bool) -> None:
    for name, is_used in used.items():
        if is_used:
            raise ValueError(f"{name} cannot be used with {setting}")
