"""Rotating, quantising and storing new tokens with PyTorch's operators, on any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._core.append.backend import Appended, Backend
from ..._core.attention.indexing import Index, put, take
from ..._core.attention.new_tokens import lengths_after, queries_advance
from ..._core.attention.parts import NewTokens
from ..._core.attention.quantization import encode, fit_scale, indexable, largest_magnitude, own_scales, scales_at
from ..._core.attention.request import Request
from ..._core.attention.rotary import rotate
from ..._core.attention.sequences import key_slots, locate_tokens
from ..._core.attention.transfers import host_copy
from ..._core.checks import FLOATS

Places = tuple[Tensor, Tensor] | None  # each packed token's sequence and its place in it. None for a batch axis
Writes = list[tuple[Tensor, Tensor]]  # each tensor to write to, and what goes into its slots


class Vanilla(Backend):
    name, devices, dtypes = "vanilla", None, FLOATS

    def forward(self, request: Request) -> Appended:
        rotated, k, v, slots, exists = prepare(request)
        storage, lengths = request.storage, lengths_after(request)
        writes = [*_writes(request.k, storage.k_scale, slots, k), *_writes(request.v, storage.v_scale, slots, v)]
        # The new tokens may be a view of a cache, so they are copied before the first write.
        writes = [(target.detach(), values.clone()) for target, values in writes]
        if exists is not None:
            (slots, writes), lengths = _without_strays(slots, writes, exists), lengths.clamp(0, request.capacity)
        before = [take(target, slots) for target, _ in writes]

        def undo() -> None:
            for (target, _), values in zip(writes, before, strict=True):
                put(target, slots, values)

        for target, values in writes:
            put(target, slots, values)
        return Appended(rotated, lengths, undo)


def prepare(request: Request) -> tuple[Tensor | None, Tensor, Tensor, Index, Tensor | None]:
    """The rotated queries, the keys and values to store, their slots, and which exist if that was not checked."""
    new = request.new
    q, k, v, offsets, before = request.q, new.k_new, new.v_new, new.cu_seqlens_k_new, request.layout.seqused_k
    rotated = None
    assert before is not None
    if offsets is None:
        batch, count, _, _ = k.shape
        places = None
    else:
        batch, (start, count) = len(before), host_copy(offsets)[[0, -1]].tolist()
        k, v = k[start:count], v[start:count]
        sequence, step = locate_tokens(offsets, count)
        places = sequence[start:], step[start:]
    slots = _counting(before, places, count)

    if new.rotary_cos is not None and new.rotary_sin is not None:
        first = before if new.rotary_seqlens is None else new.rotary_seqlens
        position = slots if first is before else _counting(first, places, count)
        k = _rotated(k, new, position.clamp(0, len(new.rotary_cos) - 1) if is_unchecked(request) else position)
        q_places = None if request.layout.cu_seqlens_q is None else locate_tokens(request.layout.cu_seqlens_q, len(q))
        position = _counting(first, q_places, q.shape[1]) if queries_advance(request) else _spread(first, q_places)
        position = position.clamp(0, len(new.rotary_cos) - 1)  # only padding can lie outside the table
        rotated = _rotated(q, new, position).contiguous()

    rows = request.layout.cache_batch_idx
    rows = _spread(torch.arange(batch, device=k.device) if rows is None else rows, places).expand_as(slots)
    if is_unchecked(request) and slots.numel():
        return rotated, k, v, *_clamped_slots(request, rows, slots)
    return rotated, k, v, key_slots(request, rows, slots), None


def is_unchecked(request: Request) -> bool:
    """On CUDA the lengths and pages stay on the device. Elsewhere the pages do, if the caller listed the lengths."""
    table = request.layout.block_table
    return request.q.is_cuda or (table is not None and not host_copy(table).is_cpu)


def _clamped_slots(request: Request, rows: Tensor, slots: Tensor) -> tuple[Index, Tensor]:
    """And which of them needed no clamping. Indexing would take page -1 for the last, which is another sequence's."""
    table = request.layout.block_table
    row, slot = rows.clamp(0, len(request.k if table is None else table) - 1), slots.clamp(0, request.capacity - 1)
    pages, places = key_slots(request, row, slot)
    page = torch.clamp(pages, 0, len(request.k) - 1)  # type: ignore[arg-type]
    return (page, places), (row == rows) & (slot == slots) & (page == pages)


def _without_strays(slots: Index, writes: Writes, exists: Tensor) -> tuple[Index, Writes]:
    """A token without a slot repeats the write of one that has a slot. If none has, they write back what is there."""
    axes, exists = exists.dim(), exists.flatten()
    source = torch.arange(len(exists), device=exists.device).where(exists, exists.byte().argmax())
    slots = tuple(x.flatten()[source] for x in slots)
    return slots, [(x, new.flatten(0, axes - 1)[source].where(exists.any(), take(x, slots))) for x, new in writes]


def _rotated(x: Tensor, new: NewTokens, position: Tensor) -> Tensor:
    assert new.rotary_cos is not None and new.rotary_sin is not None
    if not x.numel():
        return x
    if not len(new.rotary_cos):
        raise ValueError("rotary_cos has 0 positions; rotating q and k needs at least 1")
    return rotate(x, take(new.rotary_cos, (position,)), take(new.rotary_sin, (position,)), new.rotary_interleaved)


def _spread(values: Tensor, places: Places) -> Tensor:
    """From one value for each sequence to one for each token, in a shape that broadcasts to the tokens' axes."""
    return values.unsqueeze(1) if places is None else values[places[0]]


def _counting(first: Tensor, places: Places, seqlen: int) -> Tensor:
    """As `_spread`, plus each token's place in its sequence. `seqlen` is for tokens with a batch axis."""
    if places is not None:
        return first[places[0]] + places[1]
    return first.unsqueeze(1) if seqlen == 1 else first.unsqueeze(1) + torch.arange(seqlen, device=first.device)


def _writes(cache: Tensor, scale: Tensor | None, slots: Index, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if scale is None:
        yield cache, values
        return
    if (own := own_scales(cache, scale)) is None:
        scale = scales_at(scale, cache, slots)
    else:
        largest = largest_magnitude(values, [axis for axis in (-2, -1) if own.shape[axis] == 1])
        scale = fit_scale(largest, cache.dtype, own.dtype)
        yield own, scale
    yield indexable(cache), indexable(encode(values, scale, cache.dtype))


BACKEND = Vanilla()
