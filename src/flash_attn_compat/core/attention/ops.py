"""The attention operators and their gradient formula."""

from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange, reduce
from torch import Tensor

from ...backends.vanilla import attention as vanilla
from ..checks import check_device, check_dtype, check_shape
from ..dispatch.library import define, differentiable, final, schema_of
from .checks import query_axes
from .features import without_gradient
from .plans import plan
from .request import TENSOR_COUNT, Gradients, Request, Result

_REQUEST = schema_of(Request)
# The last of these, if there is one, runs each forward pass. Verify mode puts itself here.
interceptors: list[Callable[[Request], Result]] = []


def run_forward(request: Request) -> Result:
    if interceptors:
        return interceptors[-1](request)
    return plan(request).kernel.forward(request)


def _forward(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    request = Request(*fields)
    out, lse, seed = run_forward(request)
    if lse is None or not (request.needs_lse or request.needs_grad):
        lse = _new_lse(request)
    if seed is None:
        seed = _new_seed(request) if request.seed is None else request.seed.clone()
    return out, lse.contiguous(), seed


def _fake_forward(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    request = Request(*fields)
    return request.q.new_empty(request.out_shape), _new_lse(request), _new_seed(request)


def _new_lse(request: Request) -> Tensor:
    shape = request.lse_shape if request.needs_lse or request.needs_grad else (0,)
    return request.q.new_empty(shape, dtype=request.compute_dtype)


def _new_seed(request: Request) -> Tensor:
    return request.q.new_empty(0 if request.seed is None else 2, dtype=torch.int64)


def _backward(out: Tensor, lse: Tensor, dout: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    request = Request(*fields)
    if blockers := without_gradient(request):
        raise NotImplementedError(f"there is no gradient through {' or '.join(blockers)}, which is for inference only")
    kernel = plan(request).kernel
    # Ring attention supplies these three itself.
    for name, tensor in ("out", out), ("dout", dout), ("softmax_lse", lse):
        check_device(name, tensor, request.q.device)
    *batch, tokens = query_axes(request).items()
    for name, tensor in ("out", out), ("dout", dout):
        check_dtype(name, tensor, (request.q.dtype,))
        check_shape(name, tensor, **query_axes(request), heads=request.heads, head_dim=request.head_dim_v)
    check_dtype("softmax_lse", lse, (request.compute_dtype,))
    check_shape("softmax_lse", lse, **dict([*batch, ("heads", request.heads), tokens]))
    return tuple(kernel.backward(request, out, lse, dout))


def _fake_backward(out: Tensor, lse: Tensor, dout: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in fields[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    out, lse, seed = output
    request = Request(*inputs)
    request = request if request.seed is None else request._replace(seed=seed)
    ctx.save_for_backward(out, lse, *request[:TENSOR_COUNT])
    ctx.options = request[TENSOR_COUNT:]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    request = Request(*tensors, *ctx.options)
    if not (request.needs_grad or without_gradient(request)):
        # An exported graph, or vmap, hid the need for gradients from the forward pass, which kept no LSE.
        if request.dropout_p > 0:
            raise RuntimeError("this call has dropout, and was traced with inputs that do not require gradients")
        request = request._replace(needs_grad=True)
        with torch.no_grad():
            _, lse, _ = forward(*request)
    dout = torch.zeros_like(out) if dout is None else dout
    dlse = dlse if request.needs_lse else None
    dq, dk, dv = backward(request, out, lse, dout)
    if dlse is not None:
        dq_lse, dk_lse = _through_lse(request, out, lse, dlse)
        dq, dk = dq + dq_lse, dk + dk_lse
    grads = {"q": dq, "k": dk, "v": dv}
    if request.s_aux is not None:
        grads["s_aux"] = _sink_gradient(request.s_aux, out, lse, dout, dlse)
    return tuple(grads.get(field) for field in Request._fields)


class _Recorded(torch.autograd.Function):
    """The same formula for plain eager calls. The operator's own costs hundreds of microseconds with so many fields."""

    @staticmethod
    def forward(ctx: Any, request: Request, *differentiable: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        output = _forward(*request)
        _save(ctx, request, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        found: Any = Request._make(_gradients(ctx, *grads))
        return None, found.q, found.k, found.v, found.qv, found.s_aux


def run_recorded(request: Request) -> Result:
    return Result(*_Recorded.apply(request, request.q, request.k, request.v, request.qv, request.s_aux))


def _through_lse(request: Request, out: Tensor, lse: Tensor, dlse: Tensor) -> tuple[Tensor, Tensor]:
    """The scores' gradient here is p * dlse. Any backward kernel gives that when v = 0 and out . dout = -dlse."""
    unit = torch.zeros_like(out)
    unit[..., 0] = 1
    opposite = unit * rearrange(-dlse, "... head q -> ... q head 1").to(out.dtype)
    return backward(request._replace(v=torch.zeros_like(request.v)), opposite, lse, unit)[:2]


def _sink_gradient(sinks: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None) -> Tensor:
    delta = reduce(out.to(lse.dtype) * dout, "... q head d -> ... head q", "sum")
    per_row = (sinks[:, None] - lse).exp() * (-delta if dlse is None else dlse - delta)
    return reduce(per_row.where(lse > -torch.inf, 0), "... head q -> head", "sum").to(sinks.dtype)


def _dropout_mask(*fields: Any) -> Tensor:
    mask = _fake_dropout_mask(*fields).zero_()
    vanilla.fill_dropout_mask(Request(*fields), mask)
    return mask


def _fake_dropout_mask(*fields: Any) -> Tensor:
    request = Request(*fields)
    bounds = max(request.seqlen_q, request.max_seqlen_q), max(request.seqlen_k, request.max_seqlen_k)
    return request.q.new_empty(request.batch, request.heads, *((n + 127) // 128 * 128 for n in bounds))


forward = differentiable(
    define("forward", f"({_REQUEST}) -> (Tensor, Tensor, Tensor)", _forward, _fake_forward), _save, _gradients
)
_BACKWARD_SCHEMA = f"(Tensor out, Tensor lse, Tensor dout, {_REQUEST}) -> (Tensor, Tensor, Tensor)"
_backward_operator = final(define("backward", _BACKWARD_SCHEMA, _backward, _fake_backward))
_dropout_mask_operator = define("dropout_mask", f"({_REQUEST}) -> Tensor", _dropout_mask, _fake_dropout_mask)


def backward(request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
    return Gradients(*_backward_operator(out, lse, dout, *request))


def dropout_mask(request: Request) -> Tensor:
    """Upstream's S_dmask."""
    return _dropout_mask_operator(*(x.detach() if isinstance(x, Tensor) else x for x in request))
