"""The way from a Request to its Result."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled

from ..dispatch.keys import plain_key
from ..dispatch.library import untraced
from ..dispatch.router import Explained, thread_state
from . import ops
from .features import without_gradient
from .plans import check_tensors, plan_of, route
from .request import TENSOR_COUNT, Request, Result, replaced

if TYPE_CHECKING:
    from .sharding import Sharding


def attend(request: Request, out: Tensor | None = None) -> Result:
    """`out` is an offer: the result may be written there, or to a new tensor."""
    request, recorded = admit(request)
    if untraced(request.q) and (key := plain_key(request, TENSOR_COUNT)):
        kernel = plan_of(key).kernel
        if recorded:
            return ops.run_recorded(request)
        if ops.interceptors:
            return ops.run_forward(request)
        if type(out) is Tensor and hasattr(kernel, "forward_into"):
            return kernel.forward_into(request, out)
        return kernel.forward(request)
    check_tensors(request)
    if (sharding := sharding_of(request)) is not None:
        return sharding.result(attend(sharding.localize(request)))
    return Result(*ops.forward(*request))


def dropout_mask(request: Request) -> Tensor:
    """Upstream's S_dmask."""
    if (sharding := sharding_of(request)) is not None:
        return sharding.dropout_mask(ops.dropout_mask(sharding.localize(request)))
    return ops.dropout_mask(request)


def sharding_of(request: Request, *others: Any) -> "Sharding | None":
    """None unless an argument is a DTensor."""
    tensors = tuple(request)[:TENSOR_COUNT]
    if not any(isinstance(x, Tensor) and hasattr(x, "device_mesh") for x in (*tensors, *others)):
        return None
    from .sharding import Sharding  # torch.distributed.tensor is slow to import, and some builds lack it

    return Sharding(request)


def admit(request: Request) -> tuple[Request, bool]:
    """Settle whether autograd records this call. Under `explain`, the call ends here."""
    recorded = False
    if is_grad_enabled():
        recorded = (
            request.q.requires_grad
            or request.k.requires_grad
            or request.v.requires_grad
            or (request.s_aux is not None and getattr(request.s_aux, "requires_grad", False))
            or (request.qv is not None and getattr(request.qv, "requires_grad", False))
        )
        # vmap hides requires_grad. A backward pass can make up for that, except where it must repeat the dropout.
        if recorded or (request.dropout_p and torch._C._are_functorch_transforms_active()):
            check_tensors(request)
            # Inference-only calls run, as they do upstream, and raise if a backward pass reaches them.
            request = replaced(request, needs_grad=not without_gradient(request))
    if thread_state.explaining:
        raise Explained(route(request))
    return request, recorded
