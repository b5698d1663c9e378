"""A counter-based dropout mask: any entry can be recomputed from the seed. Its twin is the CPU kernel's dropout.h."""

import torch
from torch import Tensor

_WORD = 2**32 - 1


def draw_seed(device: torch.device) -> Tensor:
    """Drawn outside the operator, so that the compiler and checkpointing see the randomness."""
    return torch.randint(_WORD, (2,), dtype=torch.int64, device=device)


def kept(
    seed: Tensor, dropout_p: float, sequence: int | Tensor, heads: Tensor, queries: Tensor, keys: Tensor
) -> Tensor:
    """True where a weight survives. The indices broadcast against each other."""
    row = _mix(_mix(_mix(seed[0] + sequence) + heads) + queries)
    return _mix(row ^ _mix(seed[1] + keys)) >> 8 >= int(dropout_p * 2**24)


def _mix(x: Tensor) -> Tensor:
    # Multipliers below 2**31, so that int64 never overflows. They are from Chris Wellons' hash-prospector.
    x = x & _WORD
    x = (x ^ x >> 16) * 0x21F0AAAD & _WORD
    x = (x ^ x >> 15) * 0x735A2D97 & _WORD
    return x ^ x >> 15
