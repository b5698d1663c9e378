"""The checked and routed form of a call, cached on its static facts."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch import Tensor

from .. import backends
from .backend import Backend, Kernel
from .checks import check
from .library import PLAIN_TYPES
from .request import TENSOR_COUNT, TENSOR_FIELDS, Facts, Request, Spec
from .router import Route, choose, follow


@dataclass(frozen=True, eq=False)
class Plan:
    facts: Facts
    backend: Backend
    kernel: Kernel


def plan(request: Request) -> Plan:
    return _plan(_key(request))


def eager_kernel(request: Request) -> Kernel | None:
    """The plan's kernel, or None unless all tensors are plain ones with memory. One look-up answers both."""
    try:
        return _eager_kernel(_key(request))
    except TypeError:
        if PLAIN_TYPES.issuperset(map(type, request[:TENSOR_COUNT])):
            raise
        return None  # a subclass with symbolic sizes, which have no hash


def route(request: Request) -> Route:
    facts = _facts(_key(request))
    backend, chosen = _choose(facts)
    return chosen if backend is None else replace(chosen, details=tuple(backend.details(facts)))


def forget_plans() -> None:
    """For when a backend's availability changes."""
    _plan.cache_clear()
    _eager_kernel.cache_clear()


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; it must be a tensor")


def check_tensors(request: Request) -> None:
    for index, field in enumerate(TENSOR_FIELDS):
        if index < 3 or request[index] is not None:
            check_tensor(request.label(field), request[index])


def _key(request: Request) -> tuple[Any, ...]:
    tensors: Any = request[:TENSOR_COUNT]
    try:
        return (*[x if x is None else (x.shape, x.dtype, x.device, type(x)) for x in tensors], *request[TENSOR_COUNT:])
    except AttributeError:
        check_tensors(request)
        raise


def _facts(key: tuple[Any, ...]) -> Facts:
    specs: Any = [spec and Spec(*spec[:3]) for spec in key[:TENSOR_COUNT]]
    return Facts(*specs, *key[TENSOR_COUNT:])


def _choose(facts: Facts) -> tuple[Backend | None, Route]:
    check(facts)
    return choose(backends.load_all(), facts.q, facts.backend, lambda backend: backend.declines(facts))


@lru_cache(maxsize=4096)
def _eager_kernel(key: tuple[Any, ...]) -> Kernel | None:
    plain = key[0][2].type != "meta" and all(spec[3] in PLAIN_TYPES for spec in key[:TENSOR_COUNT] if spec)
    return _plan(key).kernel if plain else None


@lru_cache(maxsize=4096)
def _plan(key: tuple[Any, ...]) -> Plan:
    facts = _facts(key)
    backend = follow(*_choose(facts), facts.q.device, facts.backend)
    if 0 in facts.q.shape or 0 in facts.k.shape or 0 in (facts.batch, facts.seqlen_q, facts.seqlen_k):
        backend = backends.load("vanilla")  # there is nothing to compute, and vendors' kernels reject that
    return Plan(facts, backend, backend.kernel(facts))
