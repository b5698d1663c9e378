"""The way from a Request to its Result."""

import torch
from torch import Tensor

from . import ops
from .features import without_gradient
from .library import runs_eagerly
from .plans import check_tensors, route
from .request import Request, Result
from .router import Explained, thread_state


def attend(request: Request) -> Result:
    request, recorded = admit(request)
    if not recorded and runs_eagerly(request.q, request.k, request.v):
        return ops.run_forward(request)
    check_tensors(request)
    return Result(*ops.forward(*request))


def dropout_mask(request: Request) -> Tensor:
    """Upstream's S_dmask."""
    return ops.dropout_mask(request)


def admit(request: Request) -> tuple[Request, bool]:
    """Settle whether autograd records this call. Under `explain`, the call ends here."""
    recorded = torch.is_grad_enabled() and (
        request.q.requires_grad
        or request.k.requires_grad
        or request.v.requires_grad
        or getattr(request.s_aux, "requires_grad", False)
        or getattr(request.qv, "requires_grad", False)
    )
    if recorded:
        if request.block_table is not None:
            raise NotImplementedError(
                "there is no gradient through a paged cache (block_table); call it under torch.no_grad()"
            )
        check_tensors(request)
        # Other inference-only calls run, as they do upstream, and raise if a backward pass reaches them.
        request = request._replace(needs_grad=not without_gradient(request))
    if thread_state.explaining:
        raise Explained(route(request))
    return request, recorded
