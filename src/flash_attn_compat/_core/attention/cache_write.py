"""Rotating, quantising and storing new tokens with PyTorch's operators, for kernels that do not append themselves."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..dispatch.tensors import check_writable, overlap
from .indexing import Index, put, take
from .new_tokens import NewTokens, lengths_after, queries_advance
from .quantization import encode, fit_scale, indexable, largest_magnitude, scales_at, without_repeats
from .request import Request
from .rotary import rotate
from .sequences import key_slots, locate_tokens
from .transfers import host_copy

Places = tuple[Tensor, Tensor] | None  # each packed token's sequence and its place in it. None for a batch axis


def check_caches(request: Request) -> None:
    """Raises unless every tensor that an append writes to is writable, and the two scales do not overlap."""
    check_writable("k_cache", request.k)
    check_writable("v_cache", request.v)
    k_scale, v_scale = _own_scales(request.k, request.k_scale), _own_scales(request.v, request.v_scale)
    for name, scale, other in ("k_scale", k_scale, request.v_scale), ("v_scale", v_scale, request.k_scale):
        if scale is not None:
            check_writable(name, scale)
            if other is not None and overlap(scale, other):
                raise ValueError("k_scale overlaps v_scale; an append writes per-token scales, so each needs its own")


def check_shared_channels(request: Request, new: NewTokens) -> None:
    """Latent attention keeps v in the first channels of k's cache. Otherwise, v would overwrite the new keys."""
    if not request.q.is_cpu or request.k.data_ptr() != request.v.data_ptr() or not request.k.numel():
        return
    shared = min(request.head_dim, request.head_dim_v)
    count = None if new.cu_seqlens_k_new is None else int(new.cu_seqlens_k_new[-1])
    k, v = new.k_new[:count, ..., :shared], new.v_new[:count, ..., :shared]
    if new.rotary_cos is not None or not torch.allclose(k, v, rtol=0, atol=0, equal_nan=True):
        raise ValueError("v_cache overlaps k_cache, so v would overwrite the new keys; each needs memory of its own")


def written_tensors(request: Request) -> list[Tensor]:
    """The caches, and those scales that new tokens set."""
    scales = _own_scales(request.k, request.k_scale), _own_scales(request.v, request.v_scale)
    return [request.k, request.v, *(scale for scale in scales if scale is not None)]


@contextmanager
def appended(request: Request, new: NewTokens) -> Iterator[tuple[Tensor | None, Tensor]]:
    """Appends tokens that have passed their checks, and restores the caches if anything raises.

    Yields the rotated queries (None without rotary) and the new lengths.
    """
    with torch.no_grad():
        rotated, k, v, slots = _prepare(request, new)
        writes = [*_writes(request.k, request.k_scale, slots, k), *_writes(request.v, request.v_scale, slots, v)]
        # The new tokens may be a view of a cache, so they are copied before the first write.
        writes = [(target, values.clone()) for target, values in writes]
        before = [take(target, slots) for target, _ in writes]
    try:
        for target, values in writes:
            put(target, slots, values)
        yield rotated, lengths_after(request, new)
    except BaseException:
        for (target, _), values in zip(writes, before, strict=True):
            put(target, slots, values)
        raise


def _prepare(request: Request, new: NewTokens) -> tuple[Tensor | None, Tensor, Tensor, Index]:
    """The rotated queries, the keys and values to store, and their slots."""
    q, k, v, offsets, before = request.q, new.k_new, new.v_new, new.cu_seqlens_k_new, request.seqused_k
    rotated = None
    assert before is not None
    if offsets is None:
        batch, count, _, _ = k.shape
        places = None
    else:
        batch, count = len(before), int(host_copy(offsets)[-1])
        k, v = k[:count], v[:count]
        places = locate_tokens(offsets, count)
    slots = _counting(before, places, count)

    if new.rotary_cos is not None and new.rotary_sin is not None:
        first = before if new.rotary_seqlens is None else new.rotary_seqlens
        position = slots if first is before else _counting(first, places, count)
        k = _rotated(k, new, position)
        q_places = None if request.cu_seqlens_q is None else locate_tokens(request.cu_seqlens_q, len(q))
        position = _counting(first, q_places, q.shape[1]) if queries_advance(request) else _spread(first, q_places)
        position = position.clamp(max=len(new.rotary_cos) - 1)  # only padding can lie past the table's end
        rotated = _rotated(q, new, position).contiguous()

    rows = torch.arange(batch, device=k.device) if request.cache_batch_idx is None else request.cache_batch_idx
    return rotated, k, v, key_slots(request, _spread(rows, places).expand_as(slots), slots)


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
    """Each tensor to write to, and what goes into its slots."""
    if scale is None:
        yield cache.detach(), values
        return
    if (own := _own_scales(cache, scale)) is None:
        scale = scales_at(scale, cache, slots)
    else:
        largest = largest_magnitude(values, [axis for axis in (-2, -1) if own.shape[axis] == 1])
        scale = fit_scale(largest, cache.dtype).to(own.dtype)
        yield own, scale
    yield indexable(cache), indexable(encode(values, scale, cache.dtype))


def _own_scales(cache: Tensor, scale: Tensor | None) -> Tensor | None:
    """The scales as (row, slot, head or 1, channel or 1), if every slot has its own. New tokens then set theirs."""
    if scale is None:
        return None
    scale = without_repeats(scale.detach())
    return scale if scale.shape[:2] == cache.shape[:2] and scale.shape[:2] != (1, 1) else None
