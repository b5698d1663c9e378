"""The way from a request to its result, which attention and the delta rule share.

There are two paths. An eager call goes straight to its kernel, inside an autograd function if it needs gradients.
A call that anything traces or transforms goes through a PyTorch operator, which then runs the same kernel.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..checks import check_device
from . import torch_private
from .backend import Backend
from .fields import Spec, replaced, tensor_fields
from .registration import NAMESPACE, Operator
from .router import BACKEND_NAMES, Explained, Route, choose, follow, thread_state, warn_if_incomplete
from .tensors import check_memory, check_readable, has_tangent, runs_eagerly, without_autocast

# Named tuples. A request has at least the fields q, needs_grad and backend, and a method `label`.
Request = TypeVar("Request", bound=Any)
Facts = TypeVar("Facts", bound=Any)
Result = TypeVar("Result", bound=Any)

_PIN_VANILLA = 'pin backend="vanilla", or use `with flash_attn_compat.use_backend("vanilla")`'
_NO_FORWARD_MODE = f"this backend has no forward-mode derivative (jvp); {_PIN_VANILLA}"
_NO_SECOND_DERIVATIVE = f"this backend has no second derivative; {_PIN_VANILLA}"


class Plan(NamedTuple):
    """A call that has been checked and routed."""

    backend: Any
    kernel: Any


# The last of these, if there is one, runs each forward pass. Verify mode puts itself here.
interceptors: list[Callable[["Op[Any, Any, Any]", Plan, Any], Any]] = []


class Op(ABC, Generic[Request, Facts, Result]):
    title: ClassVar[str]  # for people
    operator_names: ClassVar[tuple[str, str]]  # of the forward and the backward pass, under torch.ops
    request_type: ClassVar[Any]
    facts_type: ClassVar[Any]
    result_type: ClassVar[Any]
    saved_type: ClassVar[Any]  # what a backward pass takes beside the request
    gradients_type: ClassVar[Any]  # what it returns: the gradients of the request's first fields
    differentiable: ClassVar[tuple[str, ...]]  # the fields that put a call into autograd's graph

    def __init__(self) -> None:
        self.backends: Sequence[Any] = ()
        fields = self.request_type._fields
        self.tensor_places = {name: fields.index(name) for name in tensor_fields(self.request_type)}
        self.plan_of = lru_cache(maxsize=4096)(self._make_plan)
        forward_name, backward_name = self.operator_names
        self.profiler_name = f"{NAMESPACE}::{forward_name}"
        self.forward = Operator(
            forward_name, [self.request_type], self._real_forward, self._fake_forward,
            outputs=len(self.result_type._fields), flops=lambda request: self.flops(request)[0],
        )  # fmt: skip
        self.backward = Operator(
            backward_name, [self.saved_type, self.request_type], self._real_backward, self._fake_backward,
            outputs=len(self.gradients_type._fields), flops=lambda saved, request: self.flops(request)[1],
        )  # fmt: skip
        self.forward.differentiate(self._save, self._gradients, _NO_FORWARD_MODE)
        self.backward.differentiate(lambda *arguments: None, _refuse_second_derivative, _NO_FORWARD_MODE)

    # What each operator defines.

    @abstractmethod
    def check(self, facts: Facts) -> None:
        """Raise for bad shapes, dtypes and options. The devices have been checked."""

    @abstractmethod
    def is_empty(self, facts: Facts) -> bool:
        """Whether there is nothing to compute. Vendors' kernels reject such calls, so the reference takes them."""

    @abstractmethod
    def outputs(self, request: Request, result: Result | None) -> tuple[Tensor, ...]:
        """The result as the forward operator returns it, with no None. Without a result, uninitialised tensors."""

    @abstractmethod
    def gradients(
        self, request: Request, kept: Sequence[Tensor], doutputs: Sequence[Tensor | None]
    ) -> dict[str, Tensor]:
        """The gradient formula, by field. It calls `backward_pass`."""

    @abstractmethod
    def run_backward(self, kernel: Any, saved: Any, request: Request) -> tuple[Tensor, ...]:
        """The body of `backward_pass`, on both paths."""

    @abstractmethod
    def flops(self, request: Request) -> tuple[int, int]:
        """What FlopCounterMode counts for the forward and for the backward pass."""

    def keep(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Which outputs `gradients` needs."""
        return ()

    def before_recording(self, plan: Plan, request: Request) -> Request:
        """Work that an eager forward pass and its backward pass can share. Autograd saves the request returned."""
        return request

    def is_inference_only(self, request: Request) -> bool:
        """Such a call runs whether or not its inputs require gradients, and raises if a backward pass reaches it."""
        return False

    # Routing.

    def use(self, *backends: Backend[Facts]) -> None:
        """Take these backends, in order of preference. The last is the reference, which serves every call."""
        self.backends = backends
        BACKEND_NAMES.extend(backend.name for backend in backends if backend.name not in BACKEND_NAMES)
        self.forget_plans()

    @property
    def reference(self) -> Any:
        return self.backends[-1]

    def forget_plans(self) -> None:
        """For when a backend's availability changes."""
        self.plan_of.cache_clear()

    def tensors(self, request: Request) -> dict[str, Any]:
        """The tensor arguments that were given, by field."""
        return {name: request[place] for name, place in self.tensor_places.items() if request[place] is not None}

    def facts(self, request: Request, tensors: dict[str, Any] | None = None) -> Facts:
        values = list(request)
        for name, x in (tensors or self.tensors(request)).items():
            values[self.tensor_places[name]] = Spec(x.shape, x.dtype, x.device)
        return self.facts_type._make(values)

    def plan(self, request: Request) -> Plan:
        """For a request that is about to run, so its memory is checked too."""
        tensors = self.tensors(request)
        for name, x in tensors.items():
            check_memory(request.label(name), x)
        return self.plan_of(self.facts(request, tensors))

    def route(self, request: Request) -> Route:
        facts = self.facts(request)
        backend, route = self._choose(facts)
        if backend is None:
            return route
        return Route(route.backend, route.declined, route.pinned, tuple(backend.details(facts)))

    def _make_plan(self, facts: Facts) -> Plan:
        backend = follow(*self._choose(facts), facts.q.device, facts.backend)
        if not facts.backend:
            warn_if_incomplete(self.backends, facts.q.device)
        backend = self.reference if self.is_empty(facts) else backend
        return Plan(backend, backend.kernel(facts))

    def _choose(self, facts: Facts) -> tuple[Any, Route]:
        self.check_devices(facts)
        self.check(facts)
        return choose(self.backends, facts)

    def check_devices(self, call: Any) -> None:
        for name, x in self.tensors(call).items():
            check_device(call.label(name), x, call.q.device)

    # The two paths.

    def run(self, request: Request) -> Result:
        request, eager, recorded = self.admit(request)
        if not eager:
            return self.run_traced(request)
        with torch_private.profiler_range(self.profiler_name):
            plan = self.plan(request)
            if recorded and not plan.backend.differentiable:
                request = self.before_recording(plan, request)
                inputs = [getattr(request, name) for name in self.differentiable]
                return self.result_type(*_Recorded.apply(self, plan, request, *inputs))
            return self._execute(plan, request)

    def admit(self, request: Request) -> tuple[Request, bool, bool]:
        """Settle whether the call is eager, and whether autograd records it. Under `explain`, the call ends here."""
        tensors = self.tensors(request)
        eager, recorded = runs_eagerly(tensors.values()), False
        if not eager:
            for name, x in tensors.items():
                check_readable(request.label(name), x)
        if torch.is_grad_enabled():
            for name, x in tensors.items():
                if x.requires_grad and name in self.differentiable:
                    recorded = True
                elif x.requires_grad:  # a constant, as upstream: ALiBi's slopes are often a parameter
                    request = replaced(request, **{name: x.detach()})
        # A trace is replayed with and without gradients, and must be the same for both.
        if recorded and not torch.jit.is_tracing() and not self.is_inference_only(request):
            request = replaced(request, needs_grad=True)
        if thread_state.explaining:
            raise Explained(self.route(request))
        return request, eager, recorded

    def run_traced(self, request: Request) -> Result:
        if _exporting_to_onnx():
            return self.reference.traceable(request)
        if torch_private.in_forward_mode():
            tensors = self.tensors(request)
            if request.backend == self.reference.name:
                self.forward(replaced(request, **{name: x.detach() for name, x in tensors.items()}))  # for its checks
                return self.reference.traceable(request)
            if has_tangent(tensors.values()):
                raise NotImplementedError(_NO_FORWARD_MODE)  # the operator would silently drop the tangents
        return self.result_type(*self.forward(request))

    def _execute(self, plan: Plan, request: Request) -> Result:
        if interceptors:
            return without_autocast(request.q, interceptors[-1], self, plan, request)
        return without_autocast(request.q, plan.kernel.forward, request)

    def _real_forward(self, request: Request) -> tuple[Tensor, ...]:
        return self.outputs(request, self._execute(self.plan(request), request))

    def _fake_forward(self, request: Request) -> tuple[Tensor, ...]:
        self.check_fake(request)
        return self.outputs(request, None)

    def check_fake(self, request: Request) -> None:
        """One meta tensor sends a call to the fake kernel, and no real call follows that would check it."""
        self.check_devices(request)
        if request.q.is_meta:
            self.check(self.facts(request))

    # Gradients.

    def _save(self, ctx: Any, outputs: Sequence[Tensor], request: Request) -> None:
        tensors = self.tensors(request)
        ctx.save_for_backward(*tensors.values(), *self.keep(outputs))
        ctx.fields, ctx.options = list(tensors), replaced(request, **dict.fromkeys(tensors))
        ctx.set_materialize_grads(False)

    def _gradients(self, ctx: Any, *doutputs: Tensor | None) -> dict[str, Tensor]:
        saved = ctx.saved_tensors
        request = replaced(ctx.options, **dict(zip(ctx.fields, saved, strict=False)))
        if torch.is_grad_enabled() and request.backend == self.reference.name and not self.is_inference_only(request):
            return self._differentiable_gradients(request, doutputs)
        return self.gradients(request, saved[len(ctx.fields) :], doutputs)

    def _differentiable_gradients(self, request: Request, doutputs: Sequence[Tensor | None]) -> dict[str, Tensor]:
        """For second derivatives: autograd's own gradients of the reference's traceable form."""

        def outputs(inputs: dict[str, Tensor]) -> list[Tensor]:
            result = self.reference.traceable(replaced(request, **inputs))
            return [result[index] for index in used]

        used = [index for index, dx in enumerate(doutputs) if dx is not None and dx.numel()]
        inputs = {name: x for name, x in self.tensors(request).items() if name in self.differentiable}
        return torch.func.vjp(outputs, inputs)[1]([doutputs[index] for index in used])[0] if used else {}

    def backward_pass(self, saved: Any, request: Request) -> tuple[Tensor, ...]:
        """While autograd records, the operator is needed too, to refuse a second derivative."""
        tensors = (x for x in (*saved, *self.tensors(request).values()) if x is not None)
        if torch.is_grad_enabled() or not runs_eagerly(tensors):
            return self.backward(saved, request)
        with torch_private.profiler_range(f"{NAMESPACE}::{self.operator_names[1]}"):
            return self._real_backward(saved, request)

    def _real_backward(self, saved: Any, request: Request) -> tuple[Tensor, ...]:
        for name, x in saved._asdict().items():
            if x is not None:
                check_memory(name, x)
        return without_autocast(request.q, self.run_backward, self.plan(request).kernel, saved, request)

    def _fake_backward(self, saved: Any, request: Request) -> tuple[Tensor, ...]:
        for name, x in (self.tensors(request) | saved._asdict()).items():
            if x is not None:
                check_device(name, x, request.q.device)
        inputs = request[: len(self.gradients_type._fields)]
        return tuple(request.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


class _Recorded(torch.autograd.Function):
    """The operator's gradient formula, for eager calls. Dispatching so many fields takes hundreds of microseconds."""

    @staticmethod
    def forward(ctx: Any, op: Op[Any, Any, Any], plan: Plan, request: Any, *inputs: Tensor | None) -> tuple[Any, ...]:
        result = op._execute(plan, request)
        op._save(ctx, result, request)
        ctx.op = op
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.op._gradients(ctx, *doutputs)
        return None, None, None, *map(found.get, ctx.op.differentiable)


def _refuse_second_derivative(ctx: Any, *doutputs: Tensor | None) -> dict[str, Tensor]:
    raise NotImplementedError(_NO_SECOND_DERIVATIVE)


def _exporting_to_onnx() -> bool:
    """torch.onnx is slow to import, and an export has imported it."""
    return not torch.compiler.is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
