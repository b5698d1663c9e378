"""Appending to a KV cache: a mutating step of its own, which checks the whole call before it writes."""

from typing import Any

import torch
from torch import Tensor

from ..checks import MAX_SEQLEN, check_device, check_tensor, integer
from ..dispatch import torch_private
from ..dispatch.fields import replaced
from ..dispatch.op import Plan, interceptors
from ..dispatch.registration import NAMESPACE, Operator
from ..dispatch.tensors import (
    autocast_dtype,
    autocast_to,
    check_memory,
    check_readable,
    has_tangent,
    is_lazy,
    runs_eagerly,
    without_autocast,
)
from .arguments import checked_batch_size
from .cache_write import appended, check_caches, check_shared_channels
from .new_tokens import NewTokens, check_shapes, check_values, lengths_after
from .op import ATTENTION, sharding_of
from .request import Request, Result
from .transfers import downloaded, has_host_copy, on_host, remember, upload

_WRITTEN = ("k", "v", "k_scale", "v_scale")


def cache_lengths(cache_seqlens: Any, q: Tensor, cu_seqlens_q: Tensor | None = None) -> Tensor | None:
    """`cache_seqlens` as one length for each sequence."""
    if cache_seqlens is None or (isinstance(cache_seqlens, Tensor) and cache_seqlens.ndim):
        return cache_seqlens
    batch = checked_batch_size(q, cu_seqlens_q)
    if isinstance(cache_seqlens, Tensor):
        check_readable("cache_seqlens", cache_seqlens)
        return cache_seqlens.expand(batch)
    keeps_copy = not q.is_cpu and runs_eagerly((q,))  # so that a backend need not download what the host already has
    if isinstance(cache_seqlens, (list, tuple)):
        listed = [integer("cache_seqlens", length) for length in cache_seqlens]
        values = torch.tensor(listed, dtype=torch.int64, device="cpu" if keeps_copy else q.device)
        return remember(upload(values, q.device), values) if keeps_copy else values
    length = integer("cache_seqlens", cache_seqlens)
    if not 0 <= length <= MAX_SEQLEN:
        raise ValueError(f"cache_seqlens is {length}; it must be from 0 to {MAX_SEQLEN}")
    lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    return remember(lengths, torch.full((batch,), length, dtype=torch.int32, device="cpu")) if keeps_copy else lengths


def attend_with_cache(request: Request, new: NewTokens) -> Result:
    """Append the new tokens, if there are any, at `request.seqused_k`; then attend to the longer cache."""
    given = new.tensors()
    if not given:
        return ATTENTION.run(request)
    if new.k_new is None and new.v_new is None:
        raise ValueError(f"{request.label(next(iter(given)))} needs new k and v, and both are None")
    for field in "k_new", "v_new", *given:
        check_tensor(request.label(field), given.get(field))
    if request.seqused_k is None:
        raise ValueError("cache_seqlens is None, which means a full cache; appending k and v needs it")
    if autocast_dtype(request.q) is not None:
        dtype = request.q.dtype
        new = replaced(new, k_new=autocast_to(dtype, "k", new.k_new), v_new=autocast_to(dtype, "v", new.v_new))
    request, eager, recorded = ATTENTION.admit(request)
    if eager and runs_eagerly(given.values()):
        with torch_private.profiler_range(f"{NAMESPACE}::append"):
            return _run_eagerly(request, new, recorded)
    for field, x in given.items():
        check_readable(request.label(field), x)
    if (sharding := sharding_of(request, *new)) is not None:
        return sharding.result(attend_with_cache(sharding.localize(request, appending=True), sharding.localize(new)))
    if has_tangent((*ATTENTION.tensors(request).values(), *given.values())):
        raise NotImplementedError("there is no forward-mode derivative (jvp) through appending k and v to a cache")
    for field in () if torch.compiler.is_compiling() else _WRITTEN:
        if (x := getattr(request, field)) is not None and is_lazy(x):  # the dispatcher would write to a copy
            raise ValueError(f"{request.label(field)} does not hold its values in memory; append to a clone of it")
    with torch.no_grad():
        rotated, seqused_k = _APPEND(request, new)
    return _attend(request, None if new.rotary_cos is None else rotated, seqused_k)


def _run_eagerly(request: Request, new: NewTokens, recorded: bool) -> Result:
    plan = _check(request, new)
    fused = not (recorded or interceptors)  # autograd and verify mode need attention as a step of its own
    if not (fused and plan.backend.checks_appends):
        request, new = _check_lengths(plan, request, new)
    if fused:
        result: Result | None = without_autocast(request.q, plan.kernel.append_and_forward, request, new)
        if result is not None:
            return result
    with appended(request, new) as (rotated, seqused_k):
        if has_host_copy(request.seqused_k):
            remember(seqused_k, lengths_after(on_host(request), on_host(new)))
        return _attend(request, rotated, seqused_k)


def _check(request: Request, new: NewTokens) -> Plan:
    plan = ATTENTION.plan(request)
    for field, x in new.tensors().items():
        check_memory(request.label(field), x)
    check_shapes(request, new)
    check_caches(request)
    check_shared_channels(request, new)
    return plan


def _check_lengths(plan: Plan, request: Request, new: NewTokens) -> tuple[Request, NewTokens]:
    """Returns the call with the host copies that the checks needed."""
    if request.q.is_cpu:
        check_values(request, new)
    elif plan.backend.reads_on_host or not request.q.is_cuda or new.cu_seqlens_k_new is not None:
        request, new = downloaded(request, new)
        check_values(on_host(request), on_host(new))
    return request, new


def _attend(request: Request, rotated: Tensor | None, seqused_k: Tensor) -> Result:
    q = request.q
    if rotated is not None:
        q = rotated + (q - q.detach()) if q.requires_grad else rotated  # stay in the graph, so that a backward raises
    return ATTENTION.run(replaced(request, q=q, seqused_k=seqused_k))


def _real_append(request: Request, new: NewTokens) -> tuple[Tensor, Tensor]:
    """Returns the rotated queries (empty without rotary) and the new lengths."""
    request, new = _check_lengths(_check(request, new), request, new)
    with appended(request, new) as (rotated, seqused_k):
        return request.q.new_empty(0) if rotated is None else rotated, seqused_k


def _fake_append(request: Request, new: NewTokens) -> tuple[Tensor, Tensor]:
    assert request.seqused_k is not None
    ATTENTION.check_fake(request)
    for field, x in new.tensors().items():
        check_device(request.label(field), x, request.q.device)
    rotated = request.q.new_empty(0 if new.rotary_cos is None else request.q.shape)
    return rotated, request.seqused_k.new_empty(request.seqused_k.shape)


_APPEND = Operator("append", [Request, NewTokens], _real_append, _fake_append, outputs=2, mutates=_WRITTEN)
