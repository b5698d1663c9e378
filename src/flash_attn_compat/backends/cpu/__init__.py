"""Placeholder for the cpu backend."""

from ...core.backend import Backend


class Missing(Backend):
    name = "cpu"
    devices = ("cpu",)
    dtypes = ()
    features = frozenset()
    verified = "Not written."


BACKEND = Missing()
