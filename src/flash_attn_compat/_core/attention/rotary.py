"""Rotary position embedding."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the first 2n channels of x (..., head, d) by the angles in cos and sin (..., n), in fp32 or better."""
    width = 2 * cos.shape[-1]
    dtype = torch.promote_types(torch.promote_types(x.dtype, cos.dtype), torch.float32)
    exact = (x if width == x.shape[-1] else x[..., :width]).to(dtype=dtype)
    first, second = (exact[..., ::2], exact[..., 1::2]) if interleaved else exact.chunk(2, dim=-1)
    cos, sin = cos.to(dtype=dtype).unsqueeze(-2), sin.to(dtype=dtype).unsqueeze(-2)
    parts = [first * cos - second * sin, first * sin + second * cos]
    rotated = torch.stack(parts, -1).reshape(*parts[0].shape[:-1], width) if interleaved else torch.cat(parts, -1)
    rotated = rotated.to(dtype=x.dtype)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], dim=-1)


# The CPU extension puts its own rotation here. It gives the same bits, for the calls that ops/_rotation.py makes.
rotate_on_cpu = rotate
