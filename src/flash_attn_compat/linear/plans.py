"""The backend of a call, checked and cached on its static facts."""

from functools import lru_cache
from typing import Any

from ..core.request import Spec
from ..core.router import Route, choose, follow
from . import backends
from .backend import Backend
from .checks import check
from .request import TENSOR_FIELDS, Facts, Request


def plan(request: Request) -> Backend:
    return _plan(_facts(request))


def route(request: Request) -> Route:
    return _choose(_facts(request))[1]


def forget_plans() -> None:
    """For when a backend's availability changes."""
    _plan.cache_clear()


def _facts(request: Request) -> Facts:
    tensors: Any = request[: len(TENSOR_FIELDS)]
    specs: Any = [x if x is None else Spec(x.shape, x.dtype, x.device) for x in tensors]
    return Facts(*specs, *request[len(specs) :])


def _choose(facts: Facts) -> tuple[Backend | None, Route]:
    check(facts)
    return choose(backends.load_all(), facts.q, facts.backend, lambda backend: backend.declines(facts))


@lru_cache(maxsize=4096)
def _plan(facts: Facts) -> Backend:
    backend = follow(*_choose(facts), facts.q.device, facts.backend)
    return backend if facts.sequences and facts.seqlen else backends.load("vanilla")  # kernels reject empty calls
