"""Appending to a KV cache: a mutating step of its own, which checks the whole call before it writes."""

from functools import lru_cache
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from ..checks import MAX_SEQLEN, check_tensor, integer
from ..dispatch.keys import Key, facts_of, key_of, plain_key
from ..dispatch.library import define, schema_of, untraced
from .arguments import autocast_to
from .attend import admit, attend, sharding_of
from .cache_write import write
from .new_tokens import NEW_TENSOR_COUNT, NewTokens, check_facts, check_types, check_values, check_writable
from .ops import interceptors
from .plans import Plan, check_tensors, plan, plan_of
from .request import TENSOR_COUNT, Request, Result, batch_size, replaced
from .sequences import Sequences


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
    q, k_new, v_new = request.q, new.k_new, new.v_new
    if k_new is None and v_new is None:
        if new.cu_seqlens_k_new is new.rotary_cos is new.rotary_sin is new.rotary_seqlens is None:
            return attend(request, out)
        field = next(field for field, value in new._asdict().items() if value is not None)
        raise ValueError(f"{field} needs new k and v, and both are None")
    new_key = untraced(q) and plain_key(new, NEW_TENSOR_COUNT)
    if not new_key or k_new is None or v_new is None:
        check_types(new)
    if request.seqused_k is None:
        raise ValueError("cache_seqlens is None, which means a full cache; appending k and v needs it")
    _, recorded = admit(request)
    if new_key and (key := plain_key(request, TENSOR_COUNT)):
        chosen = plan_of(key)
        kernel = _admit_tokens(chosen, new_key)
        check_writable(request)
        plain = not (recorded or interceptors)  # an interceptor must see the attention alone
        if plain and kernel is not None:
            found = None if q.is_cuda else check_values(request, new)
            if (result := kernel.append_and_forward(request, new, found)) is not None:
                return result
        with torch.set_grad_enabled(False):  # in half the time of no_grad
            q, seqused_k = _append(chosen, request, new)
        if plain and out is None:
            return chosen.kernel.forward(replaced(request, q=q, seqused_k=seqused_k))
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


def _append(chosen: Plan, request: Request, new: NewTokens) -> tuple[Tensor, Tensor]:
    if chosen.backend.reads_on_host or not request.q.is_cuda or new.cu_seqlens_k_new is not None:
        check_values(request, new)
    return write(request, new)


def _split(fields: tuple[Any, ...]) -> tuple[Request, NewTokens]:
    count = len(Request._fields)
    return Request(*fields[:count]), NewTokens(*fields[count:])


def _real_append(*fields: Any) -> tuple[Tensor, Tensor]:
    """Returns the rotated queries (empty without rotary) and the new lengths."""
    request, new = _split(fields)
    chosen = plan(request)
    _admit_tokens(chosen, key_of(new, NEW_TENSOR_COUNT))
    check_writable(request)
    q, seqused_k = _append(chosen, request, new)
    return q.new_empty(0) if new.rotary_cos is None else q, seqused_k


def _fake_append(*fields: Any) -> tuple[Tensor, Tensor]:
    request, new = _split(fields)
    assert request.seqused_k is not None
    q = request.q.new_empty(0 if new.rotary_cos is None else request.q.shape)
    return q, request.seqused_k.new_empty(request.seqused_k.shape)


_append_operator = define(
    "append",
    f"({schema_of(Request, mutated=('k', 'v', 'k_scale', 'v_scale'))}, {schema_of(NewTokens)}) -> (Tensor, Tensor)",
    _real_append,
    _fake_append,
)
