"""A counter-based dropout mask: any entry can be recomputed from the seed. Its twin is the CPU kernel's dropout.h."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..dispatch import torch_private
from ..dispatch.cache import MOST_KEPT
from ..dispatch.router import thread_state
from ..dispatch.tensors import PLAIN, is_capturing

_WORD = 2**32 - 1
_pins: dict[int, str] = {}  # of the latest calls with dropout, by the state of their device's generator


def repeatable_pin(q: Tensor, pin: str) -> str:
    """Each vendor draws a mask of its own, so a checkpoint must recompute a call on the backend that first served it.

    It does so outside the `use_backend` block, or in another thread, but with the generator's state restored.
    """
    if is_compiling() or not (thread_state.pin or _pins) or type(q) not in PLAIN or is_capturing(q.device):
        return pin
    read_state = getattr(getattr(torch, q.device.type, None), "get_rng_state", None)
    if read_state is None:  # as on the CPU, whose backends all draw one mask
        return pin
    state = read_state(q.device)
    key = hash((q.device, *state.tolist()))
    if torch_private.in_backward():
        return _pins.get(key, pin)
    _pins.pop(key, None)
    _pins[key] = pin
    if len(_pins) > MOST_KEPT:
        _pins.pop(next(iter(_pins)), None)
    return pin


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
