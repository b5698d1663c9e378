"""Where the samples start in a packed row, from whichever of a model's arguments says so."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .deferred import tracing


def describing(arguments: dict[str, Any], batch: int, length: int, padded: bool) -> tuple[str, Tensor] | None:
    """The argument to go by. Positions say nothing beside padding, to which they give arbitrary values."""
    if (offsets := arguments.get("cu_seq_lens_q")) is not None:
        return "cu_seq_lens_q", offsets
    for name in ("seq_idx",) if padded else ("seq_idx", "position_ids"):
        x = arguments.get(name)
        if x is not None and x.dim() <= 2 and x.shape[-1] == length and (x.dim() == 1 or x.shape[0] in (1, batch)):
            return name, x
    return None


def sample_starts(name: str, x: Tensor, batch: int, length: int, tokens: Tensor | None) -> Tensor | None:
    """(batch or 1, length), True at each sample's first token. None if every row is one sample."""
    if name == "position_ids":
        later = (x == x.amin(-1, keepdim=True)).reshape(-1, length)[:, 1:]
    else:
        ids = x.reshape(-1, length) if name == "seq_idx" else _sample_ids(x, batch, length, tokens)
        later = ids[:, 1:] != ids[:, :-1]
    return pad(later, (1, 0), value=True) if tracing() or later.any() else None


def _sample_ids(offsets: Tensor, batch: int, length: int, tokens: Tensor | None) -> Tensor:
    """The offsets count all the slots of the batch, or only those that hold tokens."""
    slots = batch * length
    places = torch.arange(slots, device=offsets.device)
    if tokens is not None:
        counts = tokens.flatten().long().cumsum(0)
        places = torch.where(offsets[-1] == counts[-1], (counts - 1).clamp(min=0), places)
    if not tracing() and (offsets[0] != 0 or offsets[-1] > slots or (offsets.diff() < 0).any()):
        raise ValueError(f"cu_seq_lens_q is {offsets.tolist()}; it must rise from 0 to at most the {slots} tokens")
    marks = places.new_zeros(slots + 1).scatter(0, offsets.long(), 1)
    return marks.cumsum(0)[places].view(batch, length)
