"""Placeholder for the tilelang backend."""

from ...core.backend import Backend


class Missing(Backend):
    name = "tilelang"
    devices = ("cuda",)
    dtypes = ()
    features = frozenset()
    verified = "Not written."


BACKEND = Missing()
