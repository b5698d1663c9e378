"""Placeholder for the npu backend."""

from ...core.backend import Backend


class Missing(Backend):
    name = "npu"
    devices = ("npu",)
    dtypes = ()
    features = frozenset()
    verified = "Not written."


BACKEND = Missing()
