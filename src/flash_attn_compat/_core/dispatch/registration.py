"""Opaque PyTorch operators, whose arguments are the fields of named tuples. They are how a traced call runs."""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from . import torch_private
from .fields import assembled, fields_of, flat
from .schemas import schema_of

NAMESPACE = "flash_attn_compat"
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def _tags() -> tuple[torch.Tag, ...]:
    """Ascend's operators take lengths on the host, so the compiler must leave ours out of the graphs that it captures.

    A tag holds for every device, and on CUDA it would cost calls their graphs. So it is set only beside torch_npu.
    """
    if hasattr(torch.Tag, "cudagraph_unsafe") and ("torch_npu" in sys.modules or find_spec("torch_npu")):
        return torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    return (torch.Tag.pt2_compliant_tag,)


class Operator:
    """One operator for all devices. `real` routes inside it, out of the compiler's sight.

    It is called with one named tuple of each type in `parts`, and so are `real`, `fake` and `flops`. The fields in
    `without` are no arguments, and keep their defaults.
    """

    def __init__(
        self,
        name: str,
        parts: Sequence[Any],
        real: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        outputs: int,
        mutates: Collection[str] = (),
        without: Collection[str] = (),
        flops: Callable[..., int] | None = None,
    ) -> None:
        self.parts, self.flops = parts, flops
        fields = {key: x for part in parts for key, x in fields_of(part).items() if key not in without}
        self.names, schema = schema_of(name, fields, mutates, outputs)

        def run_fake(*arguments: Any) -> Any:
            offsets = (x.storage_offset() for x in arguments if isinstance(x, Tensor))
            if mutates and any(isinstance(offset, torch.SymInt) for offset in offsets):
                torch_private.keep_symbolic_offsets()
            return fake(*self.unpack(arguments))

        _LIBRARY.define(schema, tags=_tags())
        _LIBRARY.impl(name, lambda *arguments: real(*self.unpack(arguments)), "CompositeExplicitAutograd")
        self.overload = getattr(getattr(torch.ops, NAMESPACE), name).default
        torch.library.register_fake(self.overload, run_fake, lib=_LIBRARY)

    def __call__(self, *parts: tuple[Any, ...]) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            for formulas in torch_private.flop_formulas():
                formulas[self.overload.overloadpacket] = self._count_flops
        values = {name: value for part in parts for name, value in flat(part).items()}
        return self.overload(*[values[name] for name in self.names])

    def _count_flops(self, *arguments: Any, out_val: Any) -> int:
        return 0 if self.flops is None else self.flops(*self.unpack(arguments))

    def unpack(self, arguments: Sequence[Any]) -> list[Any]:
        """The named tuples again. The dispatcher leaves out trailing arguments that have their defaults."""
        given = dict(zip(self.names, arguments, strict=False))
        return [assembled(part, given) for part in self.parts]

    def differentiate(
        self, save: Callable[..., None], gradients: Callable[..., dict[str, Tensor]], no_forward_mode: str
    ) -> None:
        """Attach a gradient formula, for autograd and for torch.func.

        `save(ctx, outputs, *parts)` keeps what `gradients(ctx, needed, *doutputs)` needs. That returns the gradients
        by field, at least for the fields in `needed`.
        """
        overload = self.overload

        def save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            save(ctx, output, *self.unpack(inputs))

        def gradients_in_order(ctx: Any, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
            needed = [field for field, needs in zip(self.names, ctx.needs_input_grad, strict=False) if needs]
            found = gradients(ctx, needed, *doutputs)
            return tuple(found.get(field) for field in self.names[: len(ctx.needs_input_grad)])

        class Function(torch.autograd.Function):
            forward = staticmethod(lambda *arguments: overload(*arguments))
            setup_context = staticmethod(save_arguments)
            backward = staticmethod(gradients_in_order)

            @staticmethod
            def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
                pairs = list(zip(arguments, axes, strict=True))
                calls = [
                    overload(*(x if axis is None else x.select(axis, index) for x, axis in pairs))
                    for index in range(info.batch_size)
                ]
                return tuple(map(torch.stack, zip(*calls, strict=True))), 0

            @staticmethod
            def jvp(ctx: Any, *tangents: Any) -> None:
                raise NotImplementedError(no_forward_mode)

        torch.library.register_autograd(overload, gradients_in_order, setup_context=save_arguments, lib=_LIBRARY)
        torch_private.serve_func_transforms(_LIBRARY, overload, Function.apply)
