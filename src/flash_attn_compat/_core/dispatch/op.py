"""The way from a request to its result, which attention, the append and the delta rule share.

There are two paths. An eager call goes straight to its kernel, inside an autograd function if it needs gradients.
A call that anything traces or transforms goes through a PyTorch operator, which then runs the same kernel.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from . import torch_private
from .backend import Unloadable
from .fields import replaced
from .planner import Facts, Plan, Planner, Request
from .registration import NAMESPACE, Operator
from .router import Explained, thread_state
from .tensors import check_readable, is_traced, without_autocast

Result = TypeVar("Result", bound=Any)  # a named tuple

# The last of these, if there is one, runs each forward pass. Verify mode puts itself here.
interceptors: list[Callable[["Op[Any, Any, Any]", Plan, Any], Any]] = []


class Op(Planner[Request, Facts], Generic[Request, Facts, Result]):
    title: ClassVar[str]  # for people
    operator_name: ClassVar[str]  # under torch.ops
    request_type: ClassVar[Any]
    result_type: ClassVar[Any]
    output_count: ClassVar[int]  # the result's first fields, which the operator returns
    unused: ClassVar[tuple[str, ...]] = ()  # the fields of the request that the operator does not take
    written: ClassVar[tuple[str, ...]] = ()  # those that it writes to
    differentiable: ClassVar[tuple[str, ...]] = ()  # those that put a call into autograd's graph

    def __init__(self) -> None:
        super().__init__()
        self.profiler_name = f"{NAMESPACE}::{self.operator_name}"
        self.forward = Operator(
            self.operator_name, [self.request_type], self._real_forward, self._fake_forward, outputs=self.output_count,
            mutates=self.written, without=self.unused, flops=lambda request: self.flops(request)[0],
        )  # fmt: skip

    @abstractmethod
    def outputs(self, request: Request, result: Result | None) -> tuple[Tensor, ...]:
        """The result as the operator returns it, with no None. Without a result, uninitialised tensors."""

    def flops(self, request: Request) -> tuple[int, int]:
        """What FlopCounterMode counts for the forward and for the backward pass."""
        return 0, 0

    def with_gradients(self, request: Request, needed: Collection[str]) -> Request:
        """The request of a call whose backward pass may follow, for these fields."""
        return request

    def run(self, request: Request) -> Result:
        request, plan, recorded = self.admit(request)
        if plan is None:
            return self.run_traced(request)
        with torch_private.profiler_range(self.profiler_name):
            if recorded and not plan.backend.differentiable:
                return self.run_recorded(plan, request, recorded)
            return self.execute(plan, request)

    def admit(self, request: Request) -> tuple[Request, Plan | None, dict[str, Tensor] | None]:
        """Returns the request to run, its plan if the call is eager, and its tensors if autograd records it.

        Under `explain`, the call ends here.
        """
        recording, recorded = torch.is_grad_enabled(), None
        found = None if is_traced() else self.describe(request, recording)
        if found is None:
            for name, x in self.tensors(request).items():
                check_readable(request.label(name), x)
        if recording and (found is None or found[2]):  # some tensor may require a gradient
            request, recorded = self._for_autograd(request)
        if thread_state.explaining:
            raise Explained(self.route(request))
        return request, None if found is None else self.plan(request, found), recorded

    def _for_autograd(self, request: Request) -> tuple[Request, dict[str, Tensor] | None]:
        tensors, needed = self.tensors(request), []
        for name, x in list(tensors.items()):
            if x.requires_grad and name in self.differentiable:
                needed.append(name)
            elif x.requires_grad:  # a constant, as upstream: ALiBi's slopes are often a parameter
                tensors[name] = x.detach()
                request = replaced(request, **{name: tensors[name]})
        # A trace is replayed with and without gradients, and must be the same for both.
        if needed and not torch_private.is_jit_tracing():
            request = self.with_gradients(request, needed)
        return request, tensors if needed else None

    def run_traced(self, request: Request) -> Result:
        return self.result_type(*self.forward(request))

    def run_recorded(self, plan: Plan, request: Request, tensors: dict[str, Tensor]) -> Result:
        raise NotImplementedError

    def execute(self, plan: Plan, request: Request) -> Result:
        try:
            if interceptors:
                return without_autocast(request.q, interceptors[-1], self, plan, request)
            return plan.forward(request)
        except Unloadable:
            self.forget_plans()
        return self.execute(self.plan(request), request)

    def _real_forward(self, request: Request) -> tuple[Tensor, ...]:
        return self.outputs(request, self.execute(self.plan(request), request))

    def _fake_forward(self, request: Request) -> tuple[Tensor, ...]:
        self.check_devices(request)
        if request.q.is_meta:  # one meta tensor sends a call here, and no real call follows that would check it
            self.check_whole(self.facts(request))
        return self.outputs(request, None)
