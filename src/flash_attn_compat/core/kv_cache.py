"""Appending to a KV cache: a mutating step of its own, which checks the whole call before it writes."""

from functools import lru_cache
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from .arguments import autocast_to, integer
from .attention import admit, attend, sharding_of
from .checks import MAX_SEQLEN
from .keys import Key, facts_of, key_of, plain_key
from .library import define, schema_of, untraced
from .new_tokens import (
    NEW_TENSOR_COUNT,
    NewTokens,
    check_facts,
    check_types,
    check_values,
    check_writable,
    lengths_after,
    queries_advance,
)
from .ops import interceptors
from .plans import Plan, check_tensor, check_tensors, plan, plan_of
from .quantization import QUANTIZED, encode, fit_scale, unpacked_shape
from .request import TENSOR_COUNT, Request, Result, batch_size, replaced
from .rotary import rotate
from .sequences import Sequences, key_slots, locate_tokens


class AppendingKernel(Protocol):
    """What a Kernel may add, if it can append and attend in one step."""

    def fuses(self, new: NewTokens) -> bool:
        """Whether it takes such tokens, given as Specs. The answer is cached."""
        ...

    def append_and_forward(self, request: Request, new: NewTokens, found: Sequences | None) -> Result | None:
        """Returning None leaves the call, unwritten, to the core.

        `request.seqused_k` does not count the new tokens yet. `found` does; it is None on CUDA, where nothing is read.
        """
        ...


def cache_lengths(cache_seqlens: Any, q: Tensor, cu_seqlens_q: Tensor | None = None) -> Tensor | None:
    """`cache_seqlens` as one length for each sequence."""
    if cache_seqlens is None or (isinstance(cache_seqlens, Tensor) and cache_seqlens.ndim):
        return cache_seqlens
    check_tensor("q", q)
    batch = batch_size(q, cu_seqlens_q)
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens.expand(batch)
    if isinstance(cache_seqlens, (list, tuple)):
        return torch.tensor(cache_seqlens, device=q.device)
    length = integer("cache_seqlens", cache_seqlens)
    if not 0 <= length <= MAX_SEQLEN:
        raise ValueError(f"cache_seqlens is {length}; it must be from 0 to {MAX_SEQLEN}")
    return torch.full((batch,), length, dtype=torch.int32, device=q.device)


def attend_with_cache(request: Request, new: NewTokens, out: Tensor | None = None) -> Result:
    """Append the new tokens, if there are any, at `request.seqused_k`; then attend to the longer cache."""
    if new.k_new is None and new.v_new is None:
        if new.cu_seqlens_k_new is new.rotary_cos is new.rotary_sin is new.rotary_seqlens is None:
            return attend(request, out)
        field = next(field for field, value in new._asdict().items() if value is not None)
        raise ValueError(f"{field} needs new k and v, and both are None")
    new_key = untraced(request.q) and plain_key(new, NEW_TENSOR_COUNT)
    if not new_key or new.k_new is None or new.v_new is None:
        check_types(new)
    if request.seqused_k is None:
        raise ValueError("cache_seqlens is None, which means a full cache; appending k and v needs it")
    _, recorded = admit(request)
    if new_key and (key := plain_key(request, TENSOR_COUNT)):
        kernel = _admit_tokens(plan_of(key), new_key)
        if kernel is not None and not (recorded or interceptors):  # an interceptor must see the attention alone
            check_writable(request)
            found = None if request.q.is_cuda else check_values(request, new)
            if (result := kernel.append_and_forward(request, new, found)) is not None:
                return result
        with torch.no_grad():
            q, seqused_k = _append(request, new)
    else:
        check_tensors(request)
        if torch._C._is_any_autocast_enabled():
            new = replaced(new, k_new=autocast_to(new.k_new, request.q), v_new=autocast_to(new.v_new, request.q))
        if (sharding := sharding_of(request, *new)) is not None:
            local = sharding.localize(request, appending=True), sharding.localize(new)
            return sharding.result(attend_with_cache(*local))
        with torch.no_grad():
            q, seqused_k = _append_operator(*request, *new)
    if new.rotary_cos is None:
        q = request.q
    elif request.q.requires_grad:
        q = q + (request.q - request.q.detach())  # stay in the graph, so that a backward pass raises
    return attend(replaced(request, q=q, seqused_k=seqused_k), out)


@lru_cache(maxsize=4096)
def _admit_tokens(chosen: Plan, key: Key) -> AppendingKernel | None:
    """The new tokens' static checks. Returns the plan's kernel, if it appends such tokens itself."""
    new = facts_of(NewTokens, key)
    check_facts(chosen.facts, new)
    fuses = hasattr(chosen.kernel, "fuses") and chosen.kernel.fuses(new)
    return cast(AppendingKernel, chosen.kernel) if fuses else None


def _append(request: Request, new: NewTokens) -> tuple[Tensor, Tensor]:
    """Returns the rotated queries (empty without rotary) and the new lengths."""
    assert request.seqused_k is not None
    chosen = plan(request)
    _admit_tokens(chosen, key_of(new, NEW_TENSOR_COUNT))
    check_writable(request)
    k, v, offsets = new.k_new, new.v_new, new.cu_seqlens_k_new
    seqused_k = lengths_after(request, new)
    if chosen.backend.reads_on_host or k.device.type != "cuda" or offsets is not None:
        check_values(request, new)
    if offsets is not None:
        total = int(offsets[-1])
        k, v = k[:total], v[:total]

    sequence, step = _places(k, offsets)
    q = request.q.new_empty(0)
    if new.rotary_cos is not None and new.rotary_sin is not None:
        first = request.seqused_k if new.rotary_seqlens is None else new.rotary_seqlens
        position = first[sequence] + step
        k = rotate(k, new.rotary_cos[position], new.rotary_sin[position], new.rotary_interleaved)
        q_sequence, q_step = _places(request.q, request.cu_seqlens_q)
        # Only padding can lie past the table's end.
        position = (first[q_sequence] + q_step * queries_advance(request)).clamp(max=len(new.rotary_cos) - 1)
        q = rotate(request.q, new.rotary_cos[position], new.rotary_sin[position], new.rotary_interleaved).contiguous()

    row = sequence if request.cache_batch_idx is None else request.cache_batch_idx[sequence]
    slots = key_slots(request, row, request.seqused_k[sequence] + step)
    _store(request.k, request.k_scale, slots, k)
    _store(request.v, request.v_scale, slots, v)
    return q, seqused_k


def _places(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence and its place in it, broadcasting to the leading axes of x."""
    if cu_seqlens is not None:
        return locate_tokens(cu_seqlens, len(x))
    return torch.arange(x.shape[0], device=x.device)[:, None], torch.arange(x.shape[1], device=x.device)


def _store(cache: Tensor, scale: Tensor | None, slots: tuple[Any, Tensor], values: Tensor) -> None:
    if cache.dtype not in QUANTIZED:
        cache[slots] = values
        return
    assert scale is not None
    scale = scale[(None,) * (4 - scale.dim())]
    shared = [size == 1 or stride == 0 for size, stride in zip(scale.shape, scale.stride(), strict=True)]
    if not all(shared[:2]) and all(size == 1 or not one for size, one in zip(cache.shape[:2], shared, strict=False)):
        # Every slot has a scale of its own, so the new tokens set theirs.
        own = scale[:, :, : 1 if shared[2] else None, : 1 if shared[3] else None]
        own[slots] = fit_scale(values, [axis for axis in (-2, -1) if shared[axis]], cache.dtype).to(scale.dtype)
    stored = encode(values, scale.expand(unpacked_shape(cache))[slots], cache.dtype)
    as_integer = torch.int8 if cache.dtype.is_floating_point else cache.dtype  # few devices can index fp8
    cache.view(as_integer)[slots] = stored.view(as_integer)


def _split(fields: tuple[Any, ...]) -> tuple[Request, NewTokens]:
    count = len(Request._fields)
    return Request(*fields[:count]), NewTokens(*fields[count:])


def _fake_append(*fields: Any) -> tuple[Tensor, Tensor]:
    request, new = _split(fields)
    assert request.seqused_k is not None
    q = request.q.new_empty(0 if new.rotary_cos is None else request.q.shape)
    return q, request.seqused_k.new_empty(request.seqused_k.shape)


_append_operator = define(
    "append",
    f"({schema_of(Request, mutated=('k', 'v', 'k_scale', 'v_scale'))}, {schema_of(NewTokens)}) -> (Tensor, Tensor)",
    lambda *fields: _append(*_split(fields)),
    _fake_append,
)
