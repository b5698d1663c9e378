"""Registering opaque, differentiable operators with PyTorch, and knowing when a call can do without them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("flash_attn_compat", "FRAGMENT")
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", float: "float", int: "SymInt", bool: "bool", str: "str"}
_PLAIN = (Tensor, torch.nn.Parameter)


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

    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, without_autocast, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.flash_attn_compat, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    return operator


def differentiable(operator: Any, save: Callable[..., None], gradients: Callable[..., Any]) -> Callable[..., Any]:
    """Attach a gradient formula: to the operator, which export keeps, and to a Function, which torch.func needs."""
    torch.library.register_autograd(operator, gradients, setup_context=save, lib=_LIBRARY)

    class Function(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda *args: operator(*args))
        setup_context = staticmethod(save)
        backward = staticmethod(gradients)

    @torch.compiler.allow_in_graph
    def transformed(*args: Any) -> Any:
        return Function.apply(*args)

    def call(*args: Any) -> Any:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return transformed(*args)
        return operator(*args)

    return call


def final(operator: Any) -> Callable[..., Any]:
    """For a backward operator: differentiating it raises."""

    def refuse(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError("flash_attn_compat has no second derivative; its backward pass is not differentiable")

    return differentiable(operator, lambda ctx, inputs, output: None, refuse)


def autocast_off() -> AbstractContextManager[Any]:
    """Autocast would demote fp32 scores inside a kernel that is written in torch."""
    return torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else nullcontext()


def runs_eagerly(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether nothing traces or transforms this call. Skipping the dispatcher then saves more than a small kernel."""
    return not (
        torch.compiler.is_compiling()
        or type(q) not in _PLAIN
        or type(k) not in _PLAIN
        or type(v) not in _PLAIN
        or q.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )
