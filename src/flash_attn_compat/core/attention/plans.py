"""The checked and routed form of a call, cached on its static facts."""

from dataclasses import dataclass, replace
from functools import lru_cache

from ... import backends
from ..checks import check_tensor
from ..dispatch.keys import Key, facts_of, key_of
from ..dispatch.router import Route, choose, follow
from .backend import Backend, Kernel
from .checks import check
from .request import TENSOR_COUNT, TENSOR_FIELDS, Facts, Request


@dataclass(frozen=True, eq=False)
class Plan:
    facts: Facts
    backend: Backend
    kernel: Kernel


def plan(request: Request) -> Plan:
    return plan_of(_key(request))


@lru_cache(maxsize=4096)
def plan_of(key: Key) -> Plan:
    facts = facts_of(Facts, key)
    backend = follow(*_choose(facts), facts.q.device, facts.backend)
    if 0 in facts.q.shape or 0 in facts.k.shape or 0 in (facts.batch, facts.seqlen_q, facts.seqlen_k):
        backend = backends.load("vanilla")  # there is nothing to compute, and vendors' kernels reject that
    return Plan(facts, backend, backend.kernel(facts))


def route(request: Request) -> Route:
    facts = facts_of(Facts, _key(request))
    backend, chosen = _choose(facts)
    return chosen if backend is None else replace(chosen, details=tuple(backend.details(facts)))


def forget_plans() -> None:
    """For when a backend's availability changes."""
    plan_of.cache_clear()


def check_tensors(request: Request) -> None:
    for index, field in enumerate(TENSOR_FIELDS):
        if index < 3 or request[index] is not None:
            check_tensor(request.label(field), request[index])


def _key(request: Request) -> Key:
    try:
        return key_of(request, TENSOR_COUNT)
    except AttributeError:
        check_tensors(request)
        raise


def _choose(facts: Facts) -> tuple[Backend | None, Route]:
    check(facts)
    return choose(backends.load_all(), facts.q, facts.backend, lambda backend: backend.declines(facts))
