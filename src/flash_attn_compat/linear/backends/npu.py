"""Placeholder for the npu backend."""

from ..backend import Backend


class Missing(Backend):
    name = "npu"
    devices = ("npu",)
    dtypes = ()
    features = frozenset()
    verified = "Not written."


BACKEND = Missing()
