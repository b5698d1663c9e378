"""Placeholder for the torch backend."""

from ...core.backend import Backend


class Missing(Backend):
    name = "torch"
    devices = ("cuda",)
    dtypes = ()
    features = frozenset()
    verified = "Not written."


BACKEND = Missing()
