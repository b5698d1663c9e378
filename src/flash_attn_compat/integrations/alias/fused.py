"""Beside a real flash-attn, CUDA tensors keep its fused kernels. Attention is the router's to place."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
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


@cache  # a name that upstream has in several modules stays one object
def by_device(ours: Any, real: Any) -> Any:
    """A function or class that is `real` for CUDA tensors and `ours` for the others."""
    if not inspect.isclass(ours):
        return _function(ours, real)
    members: dict[str, Any] = {"__module__": real.__module__, "__doc__": ours.__doc__}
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

    function.__module__ = getattr(real, "__module__", function.__module__)  # where pickle will look for it
    return function
