"""Rotary embedding of a batch of sequences, from a table of angles."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..._core.attention.request import batch_size
from ..._core.attention.sequences import lengths_between, locate_tokens, padding_of
from ..._core.checks import FLOATS, INDICES, check_dtype, check_offsets_shape, check_shape, check_tensor, integer
from .._blocks import is_readable
from .._overwrite import overwrite, watched
from .._rotation import rotated

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`layers.rotary.apply_rotary_emb` in upstream's other argument order. `conjugate` negates the angles."""
    cos, sin = angles(x, cos, sin, seqlen_offsets, cu_seqlens)
    source = watched(x) if inplace else x
    result = rotated(source, cos, -sin if conjugate else sin, interleaved)
    if cu_seqlens is not None:  # tokens outside the sequences stay as they are
        padding = padding_of(x, cu_seqlens.to(x.device))
        if not is_readable(padding) or padding.any():
            result = source.where(padding[:, None, None], result)
    return overwrite(x, result) if inplace else result


def _check(x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor | None) -> None:
    for name, tensor in ("x", x), ("cos", cos), ("sin", sin):
        check_tensor(name, tensor)
        check_dtype(name, tensor, FLOATS)
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on x's device, {x.device}")
    if cu_seqlens is None and x.dim() != 4:
        check_shape("x", x, batch=None, seqlen=None, heads=None, head_dim=None)
    if cu_seqlens is not None:
        check_shape("x", x, total=None, heads=None, head_dim=None)
        check_tensor("cu_seqlens", cu_seqlens)
        check_dtype("cu_seqlens", cu_seqlens, INDICES)
        check_offsets_shape("cu_seqlens", cu_seqlens)
        if is_readable(cu_seqlens):
            lengths_between("cu_seqlens", cu_seqlens.tolist(), len(x))
    if cos.dim() != 2 or sin.shape != cos.shape:
        check_shape("cos", cos, positions=None, pairs=None)
        check_shape("sin", sin, positions=cos.shape[0], pairs=cos.shape[1])
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"cos rotates {2 * cos.shape[1]} channels; it must not exceed x's head_dim, {x.shape[-1]}")


def angles(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's row of the tables, after checking all the arguments."""
    _check(x, cos, sin, cu_seqlens)
    if cos.requires_grad or sin.requires_grad:
        cos, sin = cos.detach(), sin.detach()
    if isinstance(offsets, Tensor):
        batch = batch_size(x, cu_seqlens)
        check_dtype("seqlen_offsets", offsets, INDICES)
        if offsets.dim():
            check_shape("seqlen_offsets", offsets, batch=batch)
        offsets = offsets.to(x.device).expand(batch)
    else:
        offsets = integer("seqlen_offsets", offsets)

    if cu_seqlens is None and not isinstance(offsets, Tensor):
        end = offsets + x.shape[1]
        _check_positions(offsets, end, cos.shape[0])
        return cos[offsets:end], sin[offsets:end]
    if cu_seqlens is None:
        assert isinstance(offsets, Tensor)
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        return _look_up(cos, sin, positions)
    cu_seqlens = cu_seqlens.to(x.device)
    sequence, positions = locate_tokens(cu_seqlens, x.shape[0])
    positions = positions + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
    return _look_up(cos, sin, positions.masked_fill(padding_of(x, cu_seqlens), 0))


def _look_up(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    if is_readable(positions) and positions.numel():
        _check_positions(int(positions.min()), int(positions.max()) + 1, len(cos))
    return embedding(positions, cos), embedding(positions, sin)  # unlike indexing, it refuses a negative position


def _check_positions(first: int, end: int, rows: int) -> None:
    if first < 0 or end > rows:
        raise ValueError(
            f"with seqlen_offsets, the tokens lie at positions {first} to {end - 1}; "
            f"cos and sin cover only 0 to {rows - 1}"
        )
