"""The backend of a call, checked and cached on its static facts."""

from functools import lru_cache

from ...backends import delta_rule_order as backends
from ..dispatch.keys import Key, facts_of, key_of
from ..dispatch.router import Route, choose, follow
from .backend import Backend
from .checks import check
from .request import TENSOR_COUNT, Facts, Request


def plan(request: Request) -> Backend:
    return plan_of(key_of(request, TENSOR_COUNT))


def route(request: Request) -> Route:
    return _choose(facts_of(Facts, key_of(request, TENSOR_COUNT)))[1]


def forget_plans() -> None:
    """For when a backend's availability changes."""
    plan_of.cache_clear()


def _choose(facts: Facts) -> tuple[Backend | None, Route]:
    check(facts)
    return choose(backends.load_all(), facts.q, facts.backend, lambda backend: backend.declines(facts))


@lru_cache(maxsize=4096)
def plan_of(key: Key) -> Backend:
    facts = facts_of(Facts, key)
    backend = follow(*_choose(facts), facts.q.device, facts.backend)
    return backend if facts.sequences and facts.seqlen else backends.load("vanilla")  # kernels reject empty calls
