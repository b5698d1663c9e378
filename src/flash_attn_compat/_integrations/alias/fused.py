"""Beside a real flash-attn, CUDA tensors keep its fused kernels. Attention is the router's to place."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

FUSED_MODULES = {
    "flash_attn.layers.rotary",
    "flash_attn.losses.cross_entropy",
    "flash_attn.ops.activations",
    "flash_attn.ops.fused_dense",
    "flash_attn.ops.layer_norm",
    "flash_attn.ops.rms_norm",
    "flash_attn.ops.triton.cross_entropy",
    "flash_attn.ops.triton.layer_norm",
    "flash_attn.ops.triton.rotary",
}
_made: dict[tuple[Any, Any], Any] = {}  # so that what upstream has under several names stays one object


def by_device(module: str, name: str, ours: Any, real: Any) -> Any:
    """A function or class that is `real` for CUDA tensors and `ours` for the others."""
    if (ours, real) not in _made:
        made = _made[ours, real] = _class(ours, real) if inspect.isclass(ours) else _function(ours, real)
        made.__module__, made.__qualname__ = module, name  # where pickle will look for it
    return _made[ours, real]


def _class(ours: Any, real: Any) -> Any:
    members: dict[str, Any] = {"__doc__": ours.__doc__}
    if issubclass(ours, torch.nn.Module):  # our layers have upstream's attributes, so its forward can run on them
        members["forward"] = _function(ours.forward, real.forward)
    elif hasattr(ours, "apply"):
        members["apply"] = staticmethod(_function(ours.apply, real.apply))
    return type(ours.__name__, (ours,), members)


def _function(ours: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(ours)
    def function(*args: Any, **kwargs: Any) -> Any:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)), None)
        return (real if first is not None and first.is_cuda else ours)(*args, **kwargs)

    return function
