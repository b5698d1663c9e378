"""The backends, in the router's order of preference. Each module holds one, as `BACKEND`."""

from functools import cache
from importlib import import_module

from ..core.attention.backend import Backend
from . import cpu  # noqa: F401  Loaded now, so that it learns of a fork that comes before the first call.

_MODULES = {
    "flash_attn": "flash",
    "tilelang": "tilelang",
    "npu": "npu",
    "cpu": "cpu",
    "torch": "pytorch",
    "vanilla": "vanilla.attention",
}


def load(name: str) -> Backend:
    backend: Backend = import_module(f".{_MODULES[name]}", __name__).BACKEND
    return backend


@cache
def load_all() -> tuple[Backend, ...]:
    return tuple(map(load, _MODULES))
