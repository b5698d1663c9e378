"""The operators of the gated delta rule, and the way from a Request to its Result."""

from typing import Any

import torch
from torch import Tensor

from ..attention.request import replaced
from ..dispatch.keys import plain_key
from ..dispatch.library import define, differentiable, final, schema_of, untraced
from ..dispatch.router import Explained, thread_state
from .checks import check
from .plans import plan, plan_of, route
from .request import TENSOR_COUNT, Gradients, Request, Result

_REQUEST = schema_of(Request)
_INPUTS = len(Gradients._fields)  # the leading fields, which have gradients


def run(request: Request) -> Result:
    inputs: Any = tuple(request)[:_INPUTS]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        request = replaced(request, needs_grad=True)
    if thread_state.explaining:
        raise Explained(route(request))
    if untraced(request.q) and (key := plain_key(request, TENSOR_COUNT)):
        backend = plan_of(key)
        if backend.differentiable or not request.needs_grad:
            return backend.forward(request)
    return Result(*forward(*request))


def _forward(*fields: Any) -> tuple[Tensor, Tensor]:
    request = Request(*fields)
    out, state = plan(request).forward(request)
    return out, state if state is not None and request.output_final_state else _new_state(request)


def _fake_forward(*fields: Any) -> tuple[Tensor, Tensor]:
    request = Request(*fields)
    if request.q.is_meta:  # no real call will follow
        check(request)
    return request.v.new_empty(request.v.shape), _new_state(request)


def _new_state(request: Request) -> Tensor:
    return request.q.new_empty(request.state_shape if request.output_final_state else 0, dtype=request.compute_dtype)


def _backward(dout: Tensor, dfinal_state: Tensor | None, *fields: Any) -> tuple[Tensor, ...]:
    request = Request(*fields)
    grads: Any = plan(request).backward(request, dout, dfinal_state)
    pairs = zip(fields, grads, strict=False)
    return tuple(dout.new_empty(0) if x is None else dx.to(x.dtype).contiguous() for x, dx in pairs)


def _fake_backward(dout: Tensor, dfinal_state: Tensor | None, *fields: Any) -> tuple[Tensor, ...]:
    return tuple(dout.new_empty(0) if x is None else x.new_empty(x.shape) for x in fields[:_INPUTS])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:TENSOR_COUNT])
    ctx.options = inputs[TENSOR_COUNT:]


def _gradients(ctx: Any, dout: Tensor, dfinal_state: Tensor) -> tuple[Tensor | None, ...]:
    request = Request(*ctx.saved_tensors, *ctx.options)._replace(needs_grad=True)
    grads = backward(dout, dfinal_state if request.output_final_state else None, *request)
    return tuple(grads[i] if i < _INPUTS and x is not None else None for i, x in enumerate(request))


forward = differentiable(
    define("delta_rule", f"({_REQUEST}) -> (Tensor, Tensor)", _forward, _fake_forward), _save, _gradients
)
_BACKWARD_SCHEMA = f"(Tensor dout, Tensor? dfinal_state, {_REQUEST}) -> ({', '.join(['Tensor'] * _INPUTS)})"
backward = final(define("delta_rule_backward", _BACKWARD_SCHEMA, _backward, _fake_backward))
