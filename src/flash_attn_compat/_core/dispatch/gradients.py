"""An `Op` with a backward pass. Its eager and its traced path share one gradient formula."""

import sys
from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..checks import check_device
from . import torch_private
from .backend import Unloadable
from .fields import replaced
from .op import Op, Result
from .planner import Facts, Plan, Request
from .registration import NAMESPACE, Operator
from .tensors import check_memory, has_tangent, runs_eagerly, without_autocast

_PIN_VANILLA = 'pin backend="vanilla", or use `with flash_attn_compat.use_backend("vanilla")`'
_NO_FORWARD_MODE = f"this backend has no forward-mode derivative (jvp); {_PIN_VANILLA}"
_NO_SECOND_DERIVATIVE = f"this backend has no second derivative; {_PIN_VANILLA}"


class DifferentiableOp(Op[Request, Facts, Result]):
    backward_name: ClassVar[str]  # under torch.ops
    saved_type: ClassVar[Any]  # what a backward pass takes beside the request
    gradient_fields: ClassVar[tuple[str, ...]]  # the fields whose gradients it returns

    def __init__(self) -> None:
        super().__init__()
        self.forward.differentiate(self._save, self._gradients, _NO_FORWARD_MODE)
        self.backward = self.define_backward(self.backward_name, self.gradient_fields)

    # What each operator defines.

    @abstractmethod
    def gradients(
        self, request: Request, needed: Collection[str], kept: Sequence[Tensor], doutputs: Sequence[Tensor | None]
    ) -> dict[str, Tensor]:
        """The gradient formula, by field. It calls `backward_pass`."""

    @abstractmethod
    def run_backward(self, kernel: Any, saved: Any, request: Request) -> tuple[Tensor, ...]:
        """The body of `backward_pass`, on both paths."""

    def keep(self, request: Request, outputs: Sequence[Any]) -> Sequence[Tensor | None]:
        """Which outputs `gradients` needs. They are alike on both paths, since a checkpoint may repeat on the other."""
        return ()

    def is_inference_only(self, request: Request) -> bool:
        """Such a call runs whether or not its inputs require gradients, and raises if a backward pass reaches it."""
        return False

    def has_every_derivative(self, request: Request) -> bool:
        """Whether the reference gives this call its forward-mode and second derivatives, at quadratic cost."""
        return self.pin(request) == self.reference.name

    def backward_operator(self, request: Request) -> Operator:
        return self.backward

    # The forward pass.

    def with_gradients(self, request: Request, needed: Collection[str]) -> Request:
        return request if self.is_inference_only(request) else replaced(request, needs_grad=True)

    def run_recorded(self, plan: Plan, request: Request, tensors: dict[str, Tensor]) -> Result:
        return self.result_type(*_Recorded.apply((self, plan, request, tensors), *tensors.values()))

    def run_traced(self, request: Request) -> Result:
        if _exporting_to_onnx():
            return self.reference.traceable(request)
        if torch_private.in_forward_mode():
            tensors = self.tensors(request)
            if self.has_every_derivative(request):
                self.forward(replaced(request, **{name: x.detach() for name, x in tensors.items()}))  # for its checks
                return self.reference.traceable(request)
            if has_tangent(tensors.values()):
                raise NotImplementedError(_NO_FORWARD_MODE)  # the operator would silently drop the tangents
        return super().run_traced(request)

    def _save(self, ctx: Any, outputs: Sequence[Tensor], request: Request, tensors: Any = None) -> None:
        tensors = tensors or self.tensors(request)
        ctx.save_for_backward(*tensors.values(), *self.keep(request, outputs))
        ctx.fields, ctx.options = list(tensors), replaced(request, **dict.fromkeys(tensors))
        ctx.set_materialize_grads(False)

    # The backward pass.

    def define_backward(self, name: str, fields: tuple[str, ...]) -> Operator:
        operator = Operator(
            name, [self.saved_type, self.request_type], self._real_backward, partial(self._fake_backward, fields),
            outputs=len(fields), without=self.unused, flops=lambda saved, request: self.flops(request)[1],
        )  # fmt: skip
        operator.differentiate(lambda *arguments: None, _refuse_second_derivative, _NO_FORWARD_MODE)
        return operator

    def differentiate(self, saved: Any, request: Request) -> tuple[Tensor, ...]:
        """The backward pass as a call of its own, for code that does its own autograd."""
        return self.backward_pass(saved, self.admit(request)[0])

    def backward_pass(self, saved: Any, request: Request) -> tuple[Tensor, ...]:
        """While autograd records, the operator is needed too, to refuse a second derivative."""
        tensors = (x for x in (*saved, *self.tensors(request).values()) if x is not None)
        if torch.is_grad_enabled() or not runs_eagerly(tensors):
            return self.backward_operator(request)(saved, request)
        with torch_private.profiler_range(f"{NAMESPACE}::{self.backward_name}"):
            return self._real_backward(saved, request)

    def _gradients(self, ctx: Any, needed: Collection[str], *doutputs: Tensor | None) -> dict[str, Tensor]:
        saved = ctx.saved_tensors
        request = replaced(ctx.options, **dict(zip(ctx.fields, saved, strict=False)))
        if torch.is_grad_enabled() and self.has_every_derivative(request) and not self.is_inference_only(request):
            return self._differentiable_gradients(request, doutputs)
        return self.gradients(request, needed, saved[len(ctx.fields) :], doutputs)

    def _differentiable_gradients(self, request: Request, doutputs: Sequence[Tensor | None]) -> dict[str, Tensor]:
        """For second derivatives: autograd's own gradients of the reference's traceable form."""

        def outputs(inputs: dict[str, Tensor]) -> list[Tensor]:
            result = self.reference.traceable(replaced(request, **inputs))
            return [result[index] for index in used]

        used = [index for index, dx in enumerate(doutputs) if dx is not None and dx.numel()]
        inputs = {name: x for name, x in self.tensors(request).items() if name in self.differentiable}
        return torch.func.vjp(outputs, inputs)[1]([doutputs[index] for index in used])[0] if used else {}

    def _real_backward(self, saved: Any, request: Request) -> tuple[Tensor, ...]:
        for name, x in zip(saved._fields, saved, strict=True):
            if x is not None:
                check_memory(name, x)
        try:
            return without_autocast(request.q, self.run_backward, self.plan(request).kernel, saved, request)
        except Unloadable:
            self.forget_plans()
        return self._real_backward(saved, request)

    def _fake_backward(self, fields: tuple[str, ...], saved: Any, request: Request) -> tuple[Tensor, ...]:
        tensors = self.tensors(request)
        for name, x in (tensors | saved._asdict()).items():
            if x is not None:
                check_device(name, x, request.q.device)
        return tuple(request.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in map(tensors.get, fields))


class _Recorded(torch.autograd.Function):
    """The operator's gradient formula, for eager calls. Dispatching so many fields takes hundreds of microseconds."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> tuple[Any, ...]:
        ctx.op, plan, request, tensors = call
        result = ctx.op.execute(plan, request)
        ctx.op._save(ctx, result, request, tensors)
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = [name for name, needs in zip(ctx.fields, ctx.needs_input_grad[1:], strict=True) if needs]
        return None, *map(ctx.op._gradients(ctx, needed, *doutputs).get, ctx.fields)


def _refuse_second_derivative(ctx: Any, *arguments: Any) -> dict[str, Tensor]:
    raise NotImplementedError(_NO_SECOND_DERIVATIVE)


def _exporting_to_onnx() -> bool:
    """torch.onnx is slow to import, and an export has imported it."""
    return not torch.compiler.is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
