"""Rotating, quantising and storing new tokens with PyTorch's operators, for kernels that do not append themselves."""

from typing import Any

import torch
from torch import Tensor

from .new_tokens import NewTokens, queries_advance
from .quantization import encode, fit_scale, unpacked_shape
from .request import Request
from .rotary import rotate
from .sequences import key_slots, locate_tokens

Places = tuple[Tensor, Tensor] | None  # each packed token's sequence and its place in it. None for a batch axis


def write(request: Request, new: NewTokens) -> tuple[Tensor, Tensor]:
    """Appends tokens that have passed their checks. Returns the queries, rotated if need be, and the new lengths."""
    q, k, v, offsets, before = request.q, new.k_new, new.v_new, new.cu_seqlens_k_new, request.seqused_k
    assert before is not None
    if offsets is None:
        batch, count, _, _ = k.shape
        places, after = None, before + count
    else:
        batch, count = len(before), int(offsets[-1])
        k, v = k[:count], v[:count]
        places, after = locate_tokens(offsets, count), before + offsets.diff().to(before.dtype)
    slots = _counting(before, places, count)

    if new.rotary_cos is not None and new.rotary_sin is not None:
        first = before if new.rotary_seqlens is None else new.rotary_seqlens
        position = slots if first is before else _counting(first, places, count)
        k = rotate(k, new.rotary_cos[position], new.rotary_sin[position], new.rotary_interleaved)
        q_places = None if request.cu_seqlens_q is None else locate_tokens(request.cu_seqlens_q, len(q))
        position = _counting(first, q_places, q.shape[1]) if queries_advance(request) else _spread(first, q_places)
        position = position.clamp(max=len(new.rotary_cos) - 1)  # only padding can lie past the table's end
        q = rotate(q, new.rotary_cos[position], new.rotary_sin[position], new.rotary_interleaved).contiguous()

    rows = torch.arange(batch, device=k.device) if request.cache_batch_idx is None else request.cache_batch_idx
    index = key_slots(request, _spread(rows, places), slots)
    _store(request.k, request.k_scale, index, k)
    _store(request.v, request.v_scale, index, v)
    return q, after


def _spread(values: Tensor, places: Places) -> Tensor:
    """Each token's sequence's value, broadcasting to the tokens' leading axes."""
    return values.unsqueeze(1) if places is None else values[places[0]]


def _counting(first: Tensor, places: Places, seqlen: int) -> Tensor:
    """As `_spread`, plus each token's place in its sequence. `seqlen` is for tokens with a batch axis."""
    if places is not None:
        return first[places[0]] + places[1]
    return first.unsqueeze(1) if seqlen == 1 else first.unsqueeze(1) + torch.arange(seqlen, device=first.device)


def _store(cache: Tensor, scale: Tensor | None, slots: tuple[Any, Tensor], values: Tensor) -> None:
    if scale is None:
        cache.index_put_(slots, values)
        return
    scale = scale[(None,) * (4 - scale.dim())]
    shared = [size == 1 or stride == 0 for size, stride in zip(scale.shape, scale.stride(), strict=True)]
    if not all(shared[:2]) and all(size == 1 or not one for size, one in zip(cache.shape[:2], shared, strict=False)):
        # Every slot has a scale of its own, so the new tokens set theirs.
        own = scale[:, :, : 1 if shared[2] else None, : 1 if shared[3] else None]
        own[slots] = fit_scale(values, [axis for axis in (-2, -1) if shared[axis]], cache.dtype).to(scale.dtype)
    stored = encode(values, scale.expand(unpacked_shape(cache))[slots], cache.dtype)
    as_integer = torch.int8 if cache.dtype.is_floating_point else cache.dtype  # few devices can index fp8
    cache.view(as_integer)[slots] = stored.view(as_integer)
