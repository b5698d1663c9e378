"""Which keys each query sees, in the cheapest exact form that our attention takes."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .deferred import tracing

FULL, CAUSAL = (-1, -1), (-1, 0)


class Sequences(NamedTuple):
    """Sequences that lie end to end."""

    cu_seqlens: Tensor
    longest: int

    @staticmethod
    def of(lengths: Tensor) -> "Sequences":
        return Sequences(pad(lengths, (1, 0)).cumsum(0, dtype=torch.int32), int(lengths.max()))


@dataclass(eq=False)
class Pattern:
    """A query sees a key if every part allows it."""

    batch: int
    queries: int
    keys: int  # any later ones, as in a static cache, are hidden
    window: tuple[int, int] = FULL
    ranges: Tensor | None = None  # (batch or 1, queries, 2)
    sequences: Sequences | None = None  # says the same as `ranges`, where those are packed sequences
    tokens: Tensor | None = None  # (batch, keys), False at padding
    dense: Tensor | None = None  # a boolean or an additive mask
    indices: Tensor | None = None  # (batch, queries, topk)
    derived: dict[Any, Any] = field(default_factory=dict, init=False)  # work that the layers of a forward pass share

    def hides_nothing(self) -> bool:
        return self.window == FULL and self.ranges is self.tokens is self.dense is self.indices is None

    def padded(self, tokens: Tensor | None) -> "Pattern":
        if tokens is not None:
            tokens = tokens[:, : self.keys].bool()
        return self if tokens is None or (not tracing() and tokens.all()) else replace(self, tokens=tokens)

    def within(self, first: Tensor, end: Tensor) -> "Pattern":
        """Each query keeps its keys from `first` to before `end`, which are (batch or 1, queries)."""
        if self.ranges is not None:
            first, end = first.maximum(self.ranges[..., 0]), end.minimum(self.ranges[..., 1])
        if tracing():
            return replace(self, ranges=_stack(first, end, self.keys), sequences=None)
        first, end = _stack(*_band(self, self.window, first, end), self.keys).unbind(-1)
        keys = max(int(end.max()), 1)
        tokens = None if self.tokens is None else self.tokens[:, :keys]
        return _simplest(replace(self, keys=keys, tokens=tokens, sequences=None), first, end)

    def packed(self, starts: Tensor) -> "Pattern":
        """`starts`, which is (batch or 1, queries), marks each sequence's first token."""
        return self.within(*_sequence_bounds(starts))

    def spans(self) -> tuple[Tensor, Tensor] | None:
        """Each row's first token and the end of its last. None if there is padding between two tokens."""
        if self.tokens is None or tracing():
            return None
        if "spans" not in self.derived:
            first, end, unbroken = runs(self.tokens)
            self.derived["spans"] = (first.int(), end.int()) if unbroken else None
        return self.derived["spans"]

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """The pattern as arguments of a dense call."""
        if not tracing() and device in self.derived:
            return self.derived[device]
        ranges, mask, bias = self.ranges, None, None
        if spans := self.spans():
            first, end = (x[:, None].expand(-1, self.queries) for x in spans)
            if ranges is not None:
                first, end = first.maximum(ranges[..., 0]), end.minimum(ranges[..., 1])
            ranges = _stack(first, end, self.keys)
        elif self.tokens is not None:
            mask = self.tokens[:, None, None]
        if self.dense is not None:  # which holds the padding too
            dense = self.dense[..., : self.keys]
            mask, bias = (mask, dense) if dense.is_floating_point() else (dense.bool(), None)
        blocks = None if self.indices is None else self.indices[:, :, None]
        tensors = {"key_ranges": ranges, "attn_mask": mask, "attn_bias": bias, "block_indices": blocks}
        arguments: dict[str, Any] = {name: x.to(device) for name, x in tensors.items() if x is not None}
        arguments |= {"window_size": self.window, "block_size": None if blocks is None else 1}
        if not tracing():
            self.derived[device] = arguments
        return arguments


def runs(seen: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Along the last axis: the first True, the end of the run that it starts, and whether no True lies further on."""
    first = seen.byte().argmax(-1)
    end = first + seen.sum(-1)
    return first, end, not (seen & (torch.arange(seen.shape[-1], device=seen.device) >= end[..., None])).any()


def _simplest(pattern: Pattern, first: Tensor, end: Tensor) -> Pattern:
    """A window, perhaps within packed sequences, if that gives exactly these ranges."""
    diagonal = _diagonal(pattern, first.device)
    low, high, starts = torch.zeros_like(first), torch.full_like(end, pattern.keys), None
    if pattern.queries == pattern.keys > 1:
        starts = (first == diagonal) & (pad(end[:, :-1], (1, 0)) <= diagonal)
        low, high = _sequence_bounds(starts)
    left = -1 if first.equal(low.int()) else int((diagonal - first).max())
    right = -1 if end.equal(high.int()) else int((end - 1 - diagonal).max())
    ranges = _stack(first, end, pattern.keys)
    if not _stack(*_band(pattern, (left, right), low, high), pattern.keys).equal(ranges):
        return replace(pattern, window=FULL, ranges=ranges)
    if starts is None or not low.any():
        return replace(pattern, window=(left, right), ranges=None)
    lengths = (high - low).expand(pattern.batch, -1)[(low == diagonal).expand(pattern.batch, -1)]
    ranges = _stack(low, high, pattern.keys)
    return replace(pattern, window=(left, right), ranges=ranges, sequences=Sequences.of(lengths))


def _diagonal(pattern: Pattern, device: torch.device) -> Tensor:
    return torch.arange(pattern.keys - pattern.queries, pattern.keys, device=device)


def _band(pattern: Pattern, window: tuple[int, int], first: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    (left, right), diagonal = window, _diagonal(pattern, first.device)
    return first if left < 0 else first.maximum(diagonal - left), end if right < 0 else end.minimum(
        diagonal + right + 1
    )


def _sequence_bounds(starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, where its sequence starts and ends."""
    ids = starts.long().cumsum(1)
    lengths = pad(torch.zeros_like(ids), (0, 1)).scatter_add(1, ids, torch.ones_like(ids))
    end = lengths.cumsum(1).gather(1, ids)
    return end - lengths.gather(1, ids), end


def _stack(first: Tensor, end: Tensor, keys: int) -> Tensor:
    return torch.stack(torch.broadcast_tensors(first, end), -1).clamp(0, keys).int()
