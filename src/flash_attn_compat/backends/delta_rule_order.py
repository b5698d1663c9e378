"""The gated delta rule's backends, in the router's order of preference. Each module holds one, as `BACKEND`."""

from functools import cache
from importlib import import_module

from ..core.delta_rule.backend import Backend


def load(name: str) -> Backend:
    backend: Backend = import_module(f".{name}.delta_rule", __package__).BACKEND
    return backend


@cache
def load_all() -> tuple[Backend, ...]:
    return tuple(map(load, ("fla", "npu", "cpu", "vanilla")))
