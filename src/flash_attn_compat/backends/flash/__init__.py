"""Placeholder for the flash_attn backend."""

from ...core.backend import Backend


class Missing(Backend):
    name = "flash_attn"
    devices = ("cuda",)
    dtypes = ()
    features = frozenset()
    verified = "Not written."


BACKEND = Missing()
