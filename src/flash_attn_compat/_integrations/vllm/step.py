"""One step of a model in vLLM's terms. The first layer of each kind checks and plans; the others only launch."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.append.op import APPEND
from ..._core.attention.op import ATTENTION
from ..._core.attention.parts import NO_TOKENS, Layout, Mask, NewTokens, Options, Scores, Storage
from ..._core.attention.request import Request
from ..._core.attention.sequences import locate_tokens, sequences
from ..._core.dispatch.op import interceptors
from ..._core.dispatch.planner import Plan
from ..._core.dispatch.router import current_pin

PADDING_SLOT = -1
Pages = tuple[Tensor, Tensor]  # of keys and of values, as (pages, page_size, Hk, D)


def pages_of(cache: Tensor, head_dim: int) -> Pages:
    """vLLM's cache is (pages, Hk, page_size, D + Dv). We keep a head's keys together, and then its values."""
    pages, heads, page_size, channels = cache.shape
    halves = cache.view(pages, heads, -1).split([page_size * head_dim, page_size * (channels - head_dim)], -1)
    k, v = (half.view(pages, heads, page_size, -1).transpose(1, 2) for half in halves)
    return k, v


@dataclass
class Layer:
    heads: int
    pages: Pages | None  # an encoder has none
    window: int  # counts the query's own key. -1 is unbounded
    scores: Scores[Tensor]
    storage: Storage[Tensor]

    def __post_init__(self) -> None:
        """Layers of one kind differ only in what their tensors hold."""
        values = self.heads, *(self.pages or ()), self.window, *self.scores, *self.storage
        self.kind = repr([(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in values])

    def write(self, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
        """Each token is appended as a sequence of its own, whose row of the cache is the page of its slot."""
        if self.pages is None:
            return
        count, page_size = self.pages[0].shape[:2]
        tokens = (slot_mapping[: len(key)] != PADDING_SLOT).nonzero()
        slots = slot_mapping[tokens[:, 0]]
        if len(outside := tokens[(slots < 0) | (slots >= count * page_size)]):
            raise ValueError(
                f"slot_mapping[{int(outside[0])}] = {int(slot_mapping[outside[0]])}; "
                f"it must be from 0 to {count * page_size - 1}, or {PADDING_SLOT} for padding"
            )
        layout = Layout(seqused_k=slots % page_size, cache_batch_idx=slots // page_size, from_cache=True)
        new = NewTokens(key[tokens], value[tokens])
        APPEND.run(Request(new.k_new, *self.pages, layout=layout, storage=self.storage, new=new))


class _Launch(NamedTuple):
    plan: Plan
    layout: Layout[Tensor]
    mask: Mask[Tensor]
    options: Options
    appends: bool  # whether the kernel writes the new tokens too


@dataclass
class Step:
    """The metadata of a group of layers. vLLM's cross-attention replaces `slot_mapping` after it is built."""

    query_start_loc: Tensor
    seq_lens: Tensor  # with the new tokens
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor  # or one flag for each sequence
    _launches: dict[tuple[str, bool], _Launch] = field(default_factory=dict)

    def attend(self, layer: Layer, q: Tensor, key: Tensor | None, value: Tensor | None, out: Tensor) -> None:
        """Writes the new tokens, if there are any, to their slots; then fills `out`."""
        k, v = layer.pages or (key, value)
        assert k is not None and v is not None
        kind = layer.kind, key is None
        if kind not in self._launches:
            self._launches[kind] = self._plan(layer, q, k, v, key, value)
        plan, layout, mask, options, appends = self._launches[kind]
        new = NewTokens(key, value, self.query_start_loc) if appends else NO_TOKENS
        request = Request(q, k, v, None, layout, mask, layer.scores, layer.storage, options, new)
        if not appends and key is not None and value is not None:
            layer.write(key, value, self.slot_mapping)
        if interceptors:
            out.copy_(ATTENTION.execute(plan, request).out)
        else:
            plan.kernel.forward_into(request, out)

    def _plan(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, key: Tensor | None, value: Tensor | None) -> _Launch:
        offsets, mask, options = (
            self.query_start_loc,
            self._mask(layer.window, len(q)),
            Options(backend=current_pin(None)),
        )

        def planned(lengths: Tensor, new: NewTokens) -> _Launch:
            paged = Layout(offsets, seqused_k=lengths, block_table=self.block_table, from_cache=True)
            layout = paged if layer.pages else Layout(offsets, offsets)
            request = Request(q, k, v, None, layout, mask, layer.scores, layer.storage, options, new)
            if writes and new is NO_TOKENS:
                sequences(request)  # a bad page must raise before the write
            return _Launch(ATTENTION.plan(request), layout, mask, options, new is not NO_TOKENS)

        writes = layer.pages is not None and key is not None
        if writes and not interceptors and (before := self._lengths_before(k.shape[1])) is not None:
            launch = planned(before, NewTokens(key, value, offsets))
            if launch.plan.backend.checks_appends:
                return launch
        return planned(self.seq_lens, NO_TOKENS)

    def _mask(self, window: int, tokens: int) -> Mask[Tensor]:
        side = window - 1 if window > 0 else -1
        if not isinstance(self.causal, Tensor):
            return Mask(window_left=side, window_right=0 if self.causal else side)
        offsets = self.query_start_loc
        sequence, step = locate_tokens(offsets, tokens)
        hidden = (offsets.diff()[sequence] - 1 - step) * (self.causal[sequence] != 0)
        ends = self.seq_lens[sequence] - hidden
        return Mask(key_ranges=torch.stack([torch.zeros_like(ends), ends], 1), window_left=side, window_right=side)

    def _lengths_before(self, page_size: int) -> Tensor | None:
        """None unless the slots are those that an append would choose. With padding or cross-attention they are not."""
        page, bounds = self.block_table.numpy().item, pairwise(self.query_start_loc.tolist())
        added = [
            range(end - last + first, end) for end, (first, last) in zip(self.seq_lens.tolist(), bounds, strict=False)
        ]
        with suppress(IndexError):  # a length that the table cannot hold
            slots = [
                page(row, n // page_size) * page_size + n % page_size for row, keys in enumerate(added) for n in keys
            ]
            if slots == self.slot_mapping.tolist():
                return torch.tensor([keys.start for keys in added], dtype=torch.int32)
        return None
