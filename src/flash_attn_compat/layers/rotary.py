"""Rotary position embedding, with flash-attn's names and signatures."""

from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor

from .._core.checks import check_shape, check_tensor
from .._core.dispatch.tensors import runs_eagerly
from .._core.mirror.earlier_releases import earlier_order
from ..ops._overwrite import overwrite, watched
from ..ops._rotation import rotated
from ..ops.triton.rotary import angles, apply_rotary
from ._derived_buffers import DerivedBuffers

__all__ = [
    "ApplyRotaryEmb",
    "ApplyRotaryEmbKV_",
    "ApplyRotaryEmbQKV_",
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rearrange",  # callers take these two from here, because upstream's module happens to import them
    "repeat",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate each pair of channels by 90 degrees."""
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate x (batch, seqlen, heads, head_dim) by each token's own angles, ([batch,] seqlen, rotary_dim / 2)."""
    return rotated(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first rotary_dim channels of x (batch, seqlen, heads, head_dim), or (total, ...) with `cu_seqlens`.

    Token t of a sequence uses row `seqlen_offsets + t` of cos and sin (positions, rotary_dim / 2), which get no
    gradient. The offset is an int or (batch,). `interleaved` pairs neighbouring channels instead of the two halves.
    `max_seqlen` sizes upstream's launch grid and is not needed here.
    """
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, k by its own tables if they are given.

    qkv is (batch, seqlen, 3, heads, head_dim), or with `num_heads_q` (batch, seqlen, heads_q + 2 * heads_k, head_dim).
    """
    check_tensor("qkv", qkv)
    if qkv.dim() != 4:
        check_shape("qkv", qkv, batch=None, seqlen=None, three=3, heads=None, head_dim=None)
        q, k, v = watched(qkv).unbind(2)
    else:
        heads = qkv.shape[2]
        if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
            raise ValueError(f"num_heads_q is {num_heads_q}; it must leave k and v equal shares of qkv's {heads} heads")
        heads_k = (heads - num_heads_q) // 2
        q, k, v = watched(qkv).split([num_heads_q, heads_k, heads_k], dim=2)
    angles_q = angles_k = angles(q, cos, sin, seqlen_offsets)
    if cos_k is not None or sin_k is not None:
        angles_k = angles(k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, seqlen_offsets)
    return _repack(qkv, [(q, rotated(q, *angles_q, interleaved)), (k, rotated(k, *angles_k, interleaved))], v)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate the k of kv (batch, seqlen, 2, heads, head_dim) in place."""
    check_tensor("kv", kv)
    check_shape("kv", kv, batch=None, seqlen=None, two=2, heads=None, head_dim=None)
    k, v = watched(kv).unbind(2)
    return _repack(kv, [(k, apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved))], v)


def _repack(packed: Tensor, parts: list[tuple[Tensor, Tensor]], v: Tensor) -> Tensor:
    """Overwrite each part with its rotated form. Where history is kept, one write of the whole is simpler to follow."""
    if packed.requires_grad or not runs_eagerly([packed]):
        join = torch.stack if packed.dim() == 5 else torch.cat
        return overwrite(packed, join([*(values for _, values in parts), v], dim=2))
    for part, values in parts:
        overwrite(part, values)
    return packed


# Upstream's autograd functions, for callers of `.apply`. PyTorch differentiates ours by itself.
class ApplyRotaryEmb:
    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    apply = staticmethod(apply_rotary_emb_kv_)


def _before_2_8(interleaved: Any, scale_base: Any = None, fifth: Any = None, *others: Any) -> tuple[str, ...] | None:
    return ("interleaved", "scale_base", "pos_idx_in_fp32", "device") if isinstance(fifth, bool) else None


class RotaryEmbedding(DerivedBuffers):
    """Rotary embedding that keeps its own tables. With `scale_base` it is XPos, which scales q and k inversely.

    `pos_idx_in_fp32=False`, from before flash-attn 2.8, computes the angles in the dtype that the module was cast to.
    The attributes that start with an underscore keep upstream's names, because models subclass this and use them.
    """

    inv_freq: Tensor
    scale: Tensor | None
    pos_idx_in_fp32 = True
    _continues, _center = False, 0  # XPos's scales are relative to a position, which earlier keys must share
    _tables_from: Tensor | None = None  # the inv_freq that the tables were made of
    _derived = ("inv_freq", "scale")

    @earlier_order(_before_2_8)
    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if dim <= 0 or dim % 2:
            raise ValueError(f"dim is {dim}; it must be positive and even")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32, self._follows_casts = pos_idx_in_fp32, not pos_idx_in_fp32
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._derive("scale", device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate qkv in place, or with `kv`, q and kv. `max_seqlen` saves reading a tensor of offsets on the host."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + (
                int(seqlen_offset.max()) if isinstance(seqlen_offset, Tensor) else seqlen_offset
            )
        if self.scale_base is not None:
            self._continues = isinstance(seqlen_offset, Tensor) or seqlen_offset > 0
        self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        cos_k, sin_k = (cos, sin) if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        assert cos is not None and sin is not None and cos_k is not None and sin_k is not None
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(watched(qkv), cos, sin, self.interleaved, seqlen_offsets=seqlen_offset)
        kv = apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
        return overwrite(qkv, q), kv  # last, so that a bad kv leaves q as it was

    def _derive(self, name: str, device: torch.device | str | None) -> Tensor:
        if name == "scale":
            return (self._even_channels(device) + 0.4 * self.dim) / (1.4 * self.dim)
        return self._compute_inv_freq(device)

    def _precise(self, name: str, device: torch.device) -> Tensor:
        """Mixed-precision wrappers round buffers without telling the module, and angles need all of fp32."""
        values = self._needed(name, device)
        if not self.pos_idx_in_fp32 or values.element_size() >= 4:
            return values
        derived = self._derive(name, device)
        return derived.where(derived.to(values.dtype) == values, values.float())  # the caller's own values stay

    def _even_channels(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return 1.0 / self.base ** (self._even_channels(device) / self.dim)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        table = self._cos_cached if self._tables_from is None or self._tables_from is self.inv_freq else None
        if table is not None and seqlen <= self._seq_len_cached and (table.device, table.dtype) == (device, dtype):
            return
        if table is None or not self._continues:
            self._center = seqlen // 2
        self._tables_from = self.inv_freq
        # Tables made under inference mode could not serve a later training step.
        with torch.inference_mode(False):
            positions = torch.arange(seqlen, device=device)[:, None]
            angles = positions * self._precise("inv_freq", positions.device)
            cos, sin = angles.cos(), angles.sin()
            if self.scale is not None and self.scale_base is not None:
                scale = self._precise("scale", positions.device) ** (
                    (positions - self._center).float() / self.scale_base
                )
                self._cos_k_cached, self._sin_k_cached = (cos / scale).to(dtype=dtype), (sin / scale).to(dtype=dtype)
                cos, sin = cos * scale, sin * scale
            self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype=dtype), sin.to(dtype=dtype)
