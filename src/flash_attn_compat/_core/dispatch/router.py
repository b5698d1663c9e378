"""Ranking the backends for a call, pinning one, and explaining the choice."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from . import shortcuts
from .backend import Backend

ENVIRONMENT_VARIABLE = "FLASH_ATTN_COMPAT_BACKEND"
BACKEND_NAMES: list[str] = []  # of every operator's backends, as they are passed to it


@dataclass(frozen=True)
class Route:
    """Which backend serves a call, and why the others do not."""

    backend: str | None  # None if the pinned backend, or every backend, declines
    declined: dict[str, list[str]]
    pinned: bool = False
    details: tuple[str, ...] = ()  # which of the backend's kernels, and why not a faster one

    def __str__(self) -> str:
        head = f"backend: {self.backend or 'none'}{' (pinned)' if self.pinned and self.backend else ''}"
        head += f" ({'; '.join(self.details)})" if self.details else ""
        return "\n".join([head, *(f"  {name}: {'; '.join(why)}" for name, why in self.declined.items())])


class _ThreadState(threading.local):
    # Not a ContextVar: torch.compile can trace and guard only this.
    def __init__(self) -> None:
        self.pin = ""
        self.explaining = False


thread_state = _ThreadState()
_warned: set[str] = set()


class Choice(NamedTuple):
    backend: Any  # None if there is none
    route: Route
    asked: tuple[Any, ...]  # the backends whose answers may change with the lengths or the settings


def choose(backends: Sequence[Backend[Any]], facts: Any, pin: str, failed: Mapping[str, Sequence[str]] = {}) -> Choice:
    """The first backend that wants the call, or else the first that can serve it.

    Those after one that wants it are not asked, so their packages stay unloaded. `failed` has the reasons of those
    that have failed their first-use check.
    """
    q, device_type = facts.q, facts.q.device.type
    willing, reluctant, asked, declined = None, [], [], {}
    if pin and all(backend.name != pin for backend in backends):
        declined[pin] = ["it does not implement this function"]
    for backend in backends:
        if pin and pin != backend.name:
            reasons = [f"{pin} is pinned"]
        elif not backend.serves(device_type):
            reasons = [f"it runs on {' and '.join(backend.devices or ())}, and the tensors are on {device_type}"]
        elif willing:
            reasons = [f"{willing.name} comes first"]
        else:
            reasons = [] if q.dtype in backend.dtypes else [f"{q.dtype} is not supported"]
            missing = backend.unavailable()
            if backend.has_regimes and not (reasons or missing or backend.lacks(facts)):
                asked.append(backend)
            reasons += [missing] if missing else failed.get(backend.name) or backend.declines(facts)
            if not reasons and (reasons := backend.would_rather_not(facts)):
                reluctant.append(backend)
        if reasons:
            declined[backend.name] = reasons
        else:
            willing = backend
    chosen = willing or next(iter(reluctant), None)
    name = chosen.name if chosen else None
    return Choice(chosen, Route(name, {x: why for x, why in declined.items() if x != name}, bool(pin)), tuple(asked))


def check_route(route: Route, pin: str) -> None:
    if route.backend is None and pin:
        raise NotImplementedError(f"the pinned backend declines this call. {pin}: {'; '.join(route.declined[pin])}")
    if route.backend is None:
        raise NotImplementedError(f"no backend can serve this call.\n{route}")


def warn_if_unfused(route: Route, device: torch.device) -> None:
    if route.backend == "vanilla" and device.type != "cpu":
        _warn_once(
            f"flash_attn_compat has no fused kernel for this call on {device.type}, so it will be slow.\n{route}"
        )


def warn_if_incomplete(backends: Sequence[Backend[Any]], device: torch.device) -> None:
    """pip hides the output of a build, so this is where users learn that their install has no kernel."""
    for backend in backends:
        if backend.built_in and backend.serves(device.type) and (missing := backend.unavailable()):
            _warn_once(f"flash_attn_compat cannot use its {backend.name} backend, so it will be slower: {missing}")


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def current_pin(backend: str | None) -> str:
    """The call's own pin, else the enclosing use_backend's, else the environment's."""
    if backend is not None:
        return _valid("backend", backend)
    if thread_state.pin:
        return thread_state.pin
    if not (is_dynamo_compiling() or shortcuts.may_be_set(ENVIRONMENT_VARIABLE)):
        return ""
    name = os.environ.get(ENVIRONMENT_VARIABLE)
    return _valid(ENVIRONMENT_VARIABLE, name) if name else ""


def _valid(source: str, name: str) -> str:
    clean = name.strip().lower() if isinstance(name, str) else name
    if clean not in BACKEND_NAMES:
        raise ValueError(f"{source} is {name!r}; it must be one of {', '.join(BACKEND_NAMES)}")
    return clean


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Pin a backend for this thread. A call that it declines raises. None lifts an enclosing block's pin."""
    before = thread_state.pin
    thread_state.pin = "" if name is None else _valid("backend", name)
    try:
        yield
    finally:
        thread_state.pin = before


class Explained(BaseException):
    """Carries a route out of the call that `explain` started. No `except Exception` on the way can swallow it."""

    def __init__(self, route: Route) -> None:
        self.route = route


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Route:
    """Which backend `fn(*args, **kwargs)` would use. It stops at the first attention call, before that runs."""
    thread_state.explaining = True
    try:
        fn(*args, **kwargs)
    except Explained as stop:
        return stop.route
    finally:
        thread_state.explaining = False
    raise ValueError(f"fn is {fn!r}, which made no flash_attn_compat call")
