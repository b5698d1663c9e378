"""Registers each operator's backends, in the router's order of preference. No vendor's package is imported yet."""

from importlib import import_module
from typing import Any

from .._core.append.op import APPEND
from .._core.attention.op import ATTENTION
from .._core.delta_rule.op import DELTA_RULE


def _backends(module: str, *vendors: str) -> list[Any]:
    return [import_module(f".{vendor}.{module}", __name__).BACKEND for vendor in vendors]


ATTENTION.use(*_backends("attention", "flash", "tilelang", "npu", "cpu", "pytorch", "triton", "vanilla"))
APPEND.use(*_backends("append", "cpu", "triton", "vanilla"))
DELTA_RULE.use(*_backends("delta_rule", "fla", "npu", "cpu", "vanilla"))
