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
from ..._core.attention.sequences import sequences
from ..._core.dispatch.op import interceptors
from ..._core.dispatch.planner import Plan
from ..._core.dispatch.router import current_pin
from ..._core.mirror.fa4_masks import causal_sequences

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
        offsets, side = self.query_start_loc, layer.window - 1 if layer.window > 0 else -1
        paged = Layout(offsets, seqused_k=self.seq_lens, block_table=self.block_table, from_cache=True)
        layout, options = paged if layer.pages else Layout(offsets, offsets), Options(backend=current_pin(None))
        by_sequence = isinstance(self.causal, Tensor)
        mask: Mask[Tensor] = Mask(window_left=side, window_right=side if by_sequence or not self.causal else 0)
        request = Request(q, k, v, None, layout, mask, layer.scores, layer.storage, options)
        if by_sequence:
            request = request._replace(**causal_sequences(request, self.causal))
        if layer.pages and key is not None:
            if not interceptors and (before := self._lengths_before(request.page_size)) is not None:
                both = request._replace(seqused_k=before, new=NewTokens(key, value, offsets))
                if (plan := ATTENTION.plan(both)).backend.checks_appends:
                    return _Launch(plan, both.layout, request.mask, options, True)
            sequences(request)  # a bad page must raise before the write
        return _Launch(ATTENTION.plan(request), layout, request.mask, options, False)

    def _lengths_before(self, page_size: int) -> Tensor | None:
        """None unless the slots are those that an append would choose. With padding or cross-attention they are not."""
        page, ends, before = self.block_table.numpy().item, self.seq_lens.tolist(), []
        slots: list[int] = []
        with suppress(IndexError):  # a length that the table cannot hold
            for row, (first, last) in enumerate(pairwise(self.query_start_loc.tolist())):
                before.append(ends[row] - (last - first))
                slots += (page(row, n // page_size) * page_size + n % page_size for n in range(before[row], ends[row]))
            if slots == self.slot_mapping.tolist():
                return torch.tensor(before, dtype=torch.int32)
        return None
