"""The `rotary_emb` extension."""

import torch
from torch import Tensor

from ....._core.attention.request import compute_dtype
from .....ops._overwrite import overwrite


@torch.no_grad()
def apply_rotary(x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor, out1: Tensor, out2: Tensor, conj: bool) -> None:
    """Rotates each pair (x1, x2) into (out1, out2), which may be the same tensors. `conj` rotates the other way."""
    cos, sin = cos.to(compute_dtype(x1)), sin.to(compute_dtype(x1))
    sin = -sin if conj else sin
    first, second = x1 * cos - x2 * sin, x1 * sin + x2 * cos
    overwrite(out1, first)
    overwrite(out2, second)
