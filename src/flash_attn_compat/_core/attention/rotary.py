"""Rotary position embedding."""

import torch
from einops import rearrange
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the first 2n channels of x (..., head, d) by the angles in cos and sin (..., n), in fp32 or better."""
    width = 2 * cos.shape[-1]
    pairs = "(n two)" if interleaved else "(two n)"
    exact = x[..., :width].to(torch.promote_types(x.dtype, torch.float32))
    first, second = rearrange(exact, f"... {pairs} -> two ... n", two=2).unbind()
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    rotated = torch.stack([first * cos - second * sin, first * sin + second * cos])
    rotated = rearrange(rotated, f"two ... n -> ... {pairs}").to(x.dtype)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], dim=-1)
