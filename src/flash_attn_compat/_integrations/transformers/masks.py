"""transformers' padding masks: making them, and reading from them where each sequence's tokens lie."""

import threading
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_NOTE = "_flash_attn_compat_padding"


class _ForwardPass(threading.local):
    # A model makes its masks before its first layer runs. One that makes none leaves this None, and shares nothing.
    packings: dict[tuple[Tensor, int, int], "Packing | None"] | None = None


_forward_pass = _ForwardPass()


def exporting() -> bool:
    """An exported graph must hold for other masks, so no value may be read on the host. Dynamo can break its graph."""
    return torch.jit.is_tracing() or (torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling())


def key_mask(
    batch_size: int,
    kv_length: int,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    cache_position: Tensor | None = None,
    **call: Any,
) -> Tensor | None:
    """The mask in flash attention's form: (batch, slots written so far), or None if every key counts.

    It is narrower than the keys where a static cache has slots to spare.
    """
    written = kv_length
    if "allow_is_bidirectional_skip" not in call:  # causal, so the keys end with the last query
        end = call["q_offset"] + call["q_length"] if cache_position is None else cache_position[-1] + 1
        written = torch.sym_min(kv_length, torch.sym_int(end - kv_offset))
    if attention_mask is None:
        return None if written == kv_length else _all_keys(batch_size, written, cache_position, call)
    # With a static cache, generate() sends our result through here a second time.
    start = torch.sym_min(kv_offset, torch.sym_max(0, attention_mask.shape[1] - written))
    mask = attention_mask[:, start : start + written]
    return None if not exporting() and mask.shape[1] == kv_length and mask.all() else mask


def noted_key_mask(
    batch_size: int,
    kv_length: int,
    local_size: int | None = None,
    cache_position: Tensor | None = None,
    **call: Any,
) -> Tensor | None:
    """`key_mask`, carrying a Padding, so that the layers of one forward pass share the work of reading it."""
    if not torch.compiler.is_compiling():
        _forward_pass.packings = {}
    mask = key_mask(batch_size, kv_length, cache_position=cache_position, **call)
    # A few models tell only the mask of their window, and not the attention function.
    windowed = local_size is not None and (exporting() or kv_length > local_size)
    windowed = windowed and "allow_is_bidirectional_skip" not in call
    if mask is None and not windowed:
        return None
    mask = _all_keys(batch_size, kv_length, cache_position, call) if mask is None else mask.contiguous()
    noted = mask.view_as(mask)  # a new object, which neither the caller nor the Padding holds
    setattr(noted, _NOTE, Padding(mask, local_size if windowed else None))
    return noted


def _all_keys(batch: int, keys: int, cache_position: Tensor | None, call: dict[str, Any]) -> Tensor:
    device = call["device"] if cache_position is None else cache_position.device
    return torch.ones(batch, keys, dtype=torch.bool, device=device)


class Tokens(NamedTuple):
    """Tokens picked from a padded batch, to be laid end to end."""

    places: tuple[Tensor, ...]  # (rows, columns)
    cu_seqlens: Tensor
    longest: int


class Padding:
    """Which keys count. The queries are the last of the slots that the mask covers."""

    def __init__(self, mask: Tensor, window: int | None = None) -> None:
        self.mask = mask.bool()
        self.slots = mask.shape[1]
        self.window = window
        self._tokens: dict[tuple[int, bool], Tokens] = {}

    @staticmethod
    def of(mask: Tensor) -> "Padding":
        return getattr(mask, _NOTE, None) or Padding(mask)

    @cached_property
    def full(self) -> bool:
        return not exporting() and bool(self.mask.all())

    @cached_property
    def spans(self) -> tuple[Tensor | None, Tensor, bool] | None:
        """Each row's first slot (None if all are 0), its end, and whether any ends early. None if a row has a gap."""
        starts = self.mask.byte().argmax(1)
        ends = starts + self.mask.sum(1)
        slots = torch.arange(self.slots, device=self.mask.device)
        if (self.mask & (slots >= ends[:, None])).any():
            return None
        return starts.int() if starts.any() else None, ends.int(), bool((ends < self.slots).any())

    def tokens(self, count: int, masked: bool = True) -> Tokens:
        """The tokens in the last `count` slots, or without `masked`, `count` tokens of every row."""
        if (count, masked) not in self._tokens:
            kept = self.mask[:, self.slots - count :] if masked else self.mask.new_ones(len(self.mask), count)
            lengths = pad(kept.sum(1), (1, 0))
            offsets = lengths.cumsum(0, dtype=torch.int32)
            self._tokens[count, masked] = Tokens(kept.nonzero(as_tuple=True), offsets, int(lengths.max()))
        return self._tokens[count, masked]


class Packing(NamedTuple):
    cu_seqlens: Tensor
    longest: int


def packing(position_ids: Tensor | None, batch: int, seqlen: int) -> Packing | None:
    """None unless some row holds several sequences. Each starts where the positions return to their lowest."""
    if position_ids is None or exporting() or tuple(position_ids.shape) not in ((1, seqlen), (batch, seqlen)):
        return None
    known = None if torch.compiler.is_compiling() else _forward_pass.packings
    if known is None:
        return _read_packing(position_ids, batch, seqlen)
    if (key := (position_ids, batch, seqlen)) not in known:  # a tensor's hash is its identity
        known[key] = _read_packing(*key)
    return known[key]


def _read_packing(position_ids: Tensor, batch: int, seqlen: int) -> Packing | None:
    restarts = (position_ids == position_ids.amin(1, keepdim=True))[:, 1:]
    if not restarts.any():
        return None
    starts = pad(restarts.expand(batch, -1), (1, 0), value=True).flatten().nonzero().flatten()
    cu_seqlens = pad(starts, (0, 1), value=batch * seqlen).int()
    return Packing(cu_seqlens, int(cu_seqlens.diff().max()))
