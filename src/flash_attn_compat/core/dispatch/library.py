"""Registering opaque, differentiable operators with PyTorch, and knowing when a call can do without them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map

_LIBRARY = torch.library.Library("flash_attn_compat", "FRAGMENT")
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", float: "float", int: "SymInt", bool: "bool", str: "str"}
_NO_FORWARD_MODE = "flash_attn_compat has no forward-mode derivative (jvp); use a backward pass"


def schema_of(fields: type, mutated: tuple[str, ...] = ()) -> str:
    """A named tuple's fields as operator arguments."""
    arguments = []
    for name, annotation in fields.__annotations__.items():
        kind = _SCHEMA_TYPES[annotation]
        arguments.append(f"{kind.replace('Tensor', f'Tensor({name}!)') if name in mutated else kind} {name}")
    return ", ".join(arguments)


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """One operator for all devices. `real` routes inside it, out of the compiler's sight."""

    def without_autocast(*args: Any) -> Any:
        with autocast_off():
            return real(*args)

    def traced(*args: Any) -> Any:
        if mutates and any(isinstance(x, Tensor) and isinstance(x.storage_offset(), torch.SymInt) for x in args):
            _keep_symbolic_offsets()
        return fake(*args)

    mutates = "!" in schema
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, without_autocast, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.flash_attn_compat, name).default
    torch.library.register_fake(operator, traced, lib=_LIBRARY)
    return operator


@cache
def _keep_symbolic_offsets() -> None:
    """Inductor has no rule for a view's symbolic offset, and takes it for 0: a write to kv[1] would land in kv[0]."""
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    @register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)
    def offset(view: Any) -> Any:
        traced = V.graph.current_node.meta["val"]
        return traced.node.expr if isinstance(traced, torch.SymInt) else traced


def differentiable(operator: Any, save: Callable[..., None], gradients: Callable[..., Any]) -> Callable[..., Any]:
    """Attach a gradient formula to an operator: for autograd, and for torch.func."""
    torch.library.register_autograd(operator, gradients, setup_context=save, lib=_LIBRARY)

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda *args: operator(*args))
        setup_context = staticmethod(save)
        backward = staticmethod(gradients)

        @staticmethod
        def vmap(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Any, int]:
            calls = [
                operator(*(x if axis is None else x.select(axis, index) for x, axis in zip(args, axes, strict=True)))
                for index in range(info.batch_size)
            ]
            return tree_map(lambda *parts: torch.stack(parts), *calls), 0

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> None:
            raise NotImplementedError(_NO_FORWARD_MODE)

    # torch.func accepts a Function only above all its transforms, which is where this dispatch key lies. Wrapping the
    # operator in the Function instead would be lost on export, and would take importing the compiler to declare.
    _LIBRARY.impl(operator, Function.apply, "FuncTorchDynamicLayerFrontMode")

    def call(*args: Any) -> Any:
        # The operator would silently drop the tangents.
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError(_NO_FORWARD_MODE)
        return operator(*args)

    return call


def _has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None


def final(operator: Any) -> Callable[..., Any]:
    """For a backward operator: differentiating it raises."""

    def refuse(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError("flash_attn_compat has no second derivative; its backward pass is not differentiable")

    return differentiable(operator, lambda ctx, inputs, output: None, refuse)


def autocast_off() -> AbstractContextManager[Any]:
    """Autocast would demote fp32 scores inside a kernel that is written in torch."""
    return torch._C._DisableAutocast() if _is_any_autocast_enabled() else nullcontext()


def untraced(q: Tensor) -> bool:
    """Whether nothing traces or transforms this call. Skipping the dispatcher then saves more than a small kernel."""
    return not (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_any_autocast_enabled()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or q.is_meta
    )
