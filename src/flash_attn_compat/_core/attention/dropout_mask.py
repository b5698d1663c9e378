"""Upstream's S_dmask, which shows the weights that dropout dropped."""

from torch import Tensor

from ..dispatch.fields import replaced
from ..dispatch.registration import Operator
from ..dispatch.tensors import without_autocast
from .op import ATTENTION, sharding_of
from .request import Request


def dropout_mask(request: Request) -> Tensor:
    if (sharding := sharding_of(request)) is not None:
        return sharding.dropout_mask(dropout_mask(sharding.localize()))
    return _OPERATOR(replaced(request, **{name: x.detach() for name, x in ATTENTION.tensors(request).items()}))


def _real(request: Request) -> Tensor:
    mask = _fake(request).zero_()
    without_autocast(request.q, ATTENTION.reference.fill_dropout_mask, request, mask)
    return mask


def _fake(request: Request) -> Tensor:
    bounds = max(request.seqlen_q, request.layout.max_seqlen_q), max(request.seqlen_k, request.layout.max_seqlen_k)
    return request.q.new_empty(request.batch, request.heads, *((n + 127) // 128 * 128 for n in bounds))


_OPERATOR = Operator("dropout_mask", [Request], _real, _fake, outputs=1, without=ATTENTION.unused)
