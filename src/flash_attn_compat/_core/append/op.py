"""The append as an `Op`, and attention after it. The whole call is checked before anything is written."""

from typing import Any

import torch
from torch import Tensor

from ..attention.new_tokens import check_values, lengths_after
from ..attention.op import ATTENTION, sharding_of
from ..attention.parts import NO_TOKENS
from ..attention.request import Facts, Request, Result
from ..attention.transfers import downloaded, has_host_copy, on_host, remember
from ..checks import check_tensor
from ..dispatch import torch_private
from ..dispatch.backend import Unloadable
from ..dispatch.fields import flat, replaced
from ..dispatch.op import Op, interceptors
from ..dispatch.planner import Plan
from ..dispatch.tensors import has_tangent, is_lazy
from .backend import Appended
from .checks import check_caches, flagged_queries


class Append(Op[Request, Facts, Appended]):
    title = operator_name = "append"
    request_type, facts_type, result_type, output_count = Request, Facts, Appended, 2
    lengths, length_options, written = ATTENTION.lengths, ATTENTION.length_options, ("k", "v", "k_scale", "v_scale")
    check, is_empty, traits = staticmethod(ATTENTION.check), ATTENTION.is_empty, ATTENTION.traits
    warns = False

    def pin(self, call: Any) -> str:
        """A pin names a backend of attention, and most of those have no append."""
        return call.options.backend if call.options.backend == self.reference.name else ""

    def outputs(self, request: Request, result: Appended | None) -> tuple[Tensor, ...]:
        q, lengths = request.q, request.layout.seqused_k
        assert lengths is not None
        rotated, lengths, _ = result or (q.new_empty(q.shape), lengths.new_empty(lengths.shape), None)
        return q.new_empty(0) if rotated is None or request.new.rotary_cos is None else rotated, lengths

    def run_traced(self, request: Request) -> Appended:
        tensors = self.tensors(request)
        for field in () if torch.compiler.is_compiling() else self.written:
            if field in tensors and is_lazy(tensors[field]):  # the dispatcher would write to a copy
                raise ValueError(f"{request.label(field)} does not hold its values in memory; append to a clone of it")
        rotated, lengths = self.forward(request)
        for field in self.written:
            if field in tensors:
                torch_private.guard_offsets(tensors[field])
        return Appended(None if request.new.rotary_cos is None else rotated, lengths)

    def execute(self, plan: Plan, request: Request) -> Appended:
        reads_offsets = plan.backend is self.reference and request.new.cu_seqlens_k_new is not None
        request = _before_writing(plan, request, ATTENTION.plan(request).backend.reads_on_host or reads_offsets)
        appended = super().execute(plan, request)
        if has_host_copy(request.layout.seqused_k):
            remember(appended.seqused_k, lengths_after(on_host(request)))
        return appended


APPEND = Append()


def attend_with_cache(request: Request) -> Result:
    """Append the new tokens, if there are any, at `request.layout.seqused_k`; then attend to the longer cache."""
    new = request.new
    if new.k_new is None or new.v_new is None or request.layout.seqused_k is None:
        _check_nothing_is_new(request)
        return ATTENTION.run(request)
    request, plan, recorded = ATTENTION.admit(request)
    if plan is None:
        if (sharding := sharding_of(request)) is not None:
            return sharding.result(attend_with_cache(sharding.localize()))
        if has_tangent(ATTENTION.tensors(request).values()):
            raise NotImplementedError("there is no forward-mode derivative (jvp) through appending k and v to a cache")
    elif not (recorded or interceptors) and plan.kernel.appends(request):  # those two need attention as its own step
        with torch_private.profiler_range(APPEND.profiler_name):
            return _in_one_step(plan, request)
    elif plan.backend.reads_on_host and not request.q.is_cpu:  # both steps share one download
        request = downloaded(request)
    with torch.no_grad():
        rotated, seqused_k, undo = APPEND.run(request)
    q = request.q
    if rotated is not None:
        q = rotated + (q - q.detach()) if q.requires_grad else rotated  # stay in the graph, so that a backward raises
    request = replaced(request, q=q if q.is_cpu else flagged_queries(request, q), seqused_k=seqused_k, new=NO_TOKENS)
    if undo is None:
        return ATTENTION.run(request)
    try:
        return ATTENTION.run(request)
    except BaseException:
        undo()
        raise


def _check_nothing_is_new(request: Request) -> None:
    new = request.new
    if new.k_new is not None or new.v_new is not None:
        check_tensor(request.label("k_new"), new.k_new)
        check_tensor(request.label("v_new"), new.v_new)
        raise ValueError("cache_seqlens is None, which means a full cache; appending k and v needs it")
    if not (new.cu_seqlens_k_new is new.rotary_cos is new.rotary_sin is new.rotary_seqlens is None):
        field = next(name for name, x in flat(new).items() if x is not None)
        raise ValueError(f"{request.label(field)} needs new k and v, and both are None")


def _in_one_step(plan: Plan, request: Request) -> Result:
    """For a kernel that appends and attends at once."""
    request = _before_writing(plan, request, plan.backend.reads_on_host)
    try:
        return plan.forward(request)
    except Unloadable:
        ATTENTION.forget_plans()
    return attend_with_cache(request)


def _before_writing(plan: Plan, request: Request, is_read: bool) -> Request:
    """Lengths and pages are checked wherever they are read on the host anyway. The request keeps their host copies."""
    torch.autograd.graph.increment_version(list(check_caches(request).values()))
    is_left_to_kernel = plan.backend.checks_appends and not interceptors  # verify mode reads through them first
    if not is_left_to_kernel and (is_read or not request.q.is_cuda):
        request = downloaded(request)
        check_values(on_host(request))
    return request
