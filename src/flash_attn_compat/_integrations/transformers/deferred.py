"""Tensors that are computed only if someone other than our attention looks into them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.dispatch import torch_private

_SOURCE = "_flash_attn_compat_source"


class _Once:
    """Making a `functools.cache` would take longer than a small call of attention."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self.function = function
        self.result: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.result is None:
            self.result = self.function()
        return self.result


class Deferred(Tensor):
    """Stands for `compute()`. A model may do with it what it likes, while our attention reads the cheaper `source`."""

    source: Any
    compute: _Once
    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def of(
        source: Any, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        if tracing():  # a graph drops the computation by itself if nothing uses the result
            tensor = compute()
            setattr(tensor, _SOURCE, source)
            return tensor
        deferred = Tensor._make_wrapper_subclass(Deferred, shape, dtype=dtype, device=device)
        deferred.source, deferred.compute = source, compute if isinstance(compute, _Once) else _Once(compute)
        return deferred

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # as checkpointing does
            return Deferred.of(args[0].source, args[0].compute, args[0].shape, args[0].dtype, args[0].device)

        def value(x: Any) -> Any:
            if not isinstance(x, Deferred):
                return list(map(value, x)) if isinstance(x, (list, tuple)) else x
            if func is torch.ops.aten.add.Tensor and x.dtype == torch.bool:  # a model that expects eager's mask
                return additive(x.compute(), torch.result_type(*args))
            return x.compute()

        with torch.overrides.enable_reentrant_dispatch():  # a mask function may need vmap
            args, kwargs = value(args), {name: value(x) for name, x in (kwargs or {}).items()}
        return func(*args, **kwargs)


def source_of(tensor: Tensor | None) -> Any:
    """None for a plain tensor, and for one that has been computed, which the model may then have changed."""
    if isinstance(tensor, Deferred):
        return tensor.source if tensor.compute.result is None else None
    return getattr(tensor, _SOURCE, None)


def computed(tensor: Tensor) -> Tensor:
    return tensor.compute() if isinstance(tensor, Deferred) else tensor


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def tracing() -> bool:
    """A graph must hold for other inputs, so no value may be read on the host."""
    return torch.compiler.is_compiling() or torch_private.is_jit_tracing()
