"""The forward and the backward pass as two calls, for code that does its own autograd, such as ring attention."""

import torch
from einops import reduce
from torch import Tensor

from ..checks import FLOATS, check_dtype, check_tensor
from ..dispatch.fields import replaced
from .dropout_mask import dropout_mask
from .op import ATTENTION, sharding_of
from .outputs import check_buffer, fa2_lse
from .request import Gradients, Request, Saved, batch_size, compute_dtype
from .sequences import locate_tokens

_ROWS = 128  # upstream pads each sequence's rows of softmax_d


def forward_pass(request: Request, return_softmax: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """FA2's (out, softmax_lse, S_dmask, rng_state)."""
    request = _portable(request)
    out, lse, _ = ATTENTION.run(request)
    mask = dropout_mask(request) if return_softmax and request.dropout_p else out.new_empty(0)
    rng_state = torch.zeros(2, dtype=torch.int64, device=out.device) if request.seed is None else request.seed
    return out, fa2_lse(lse), mask, rng_state


def backward_pass(
    request: Request, dout: Tensor, out: Tensor, lse: Tensor, buffers: tuple[Tensor | None, ...]
) -> tuple[Gradients, Tensor]:
    """Fills those of the buffers (dq, dk, dv) that are given. Returns the gradients and upstream's softmax_d."""
    request = replaced(_portable(request), needs_grad=True)
    for name, tensor in ("dout", dout), ("out", out), ("softmax_lse", lse):
        check_tensor(name, tensor)
    if sharding_of(request, dout, out, lse, *buffers) is not None:
        raise TypeError("q is a DTensor; the separate backward pass takes local tensors, so pass each one's to_local()")
    check_dtype("softmax_lse", lse, FLOATS[2:])
    for name, buffer, x in zip(Gradients._fields, buffers, (request.q, request.k, request.v), strict=True):
        if buffer is not None:
            check_buffer(name, buffer, x.shape, x.dtype, x.device)
    with torch.no_grad():
        ATTENTION.admit(request)
        lse = lse.to(compute_dtype(request.q)).where(lse != torch.inf, -torch.inf)
        gradients = ATTENTION.backward(Saved(out, lse, dout), request)
        softmax_d = _softmax_d(request, out, dout)  # first, because a buffer may share memory with dout
        filled = [x if buffer is None else buffer.copy_(x) for buffer, x in zip(buffers, gradients, strict=True)]
    return Gradients(*filled), softmax_d


def _portable(request: Request) -> Request:
    """The two calls are routed separately, so dropout must be the kind that any backend can repeat from the seed."""
    dropout = request.dropout_p > 0
    return replaced(request, needs_lse=True, needs_dropout_mask=dropout, seed=request.seed if dropout else None)


def _softmax_d(request: Request, out: Tensor, dout: Tensor) -> Tensor:
    rows = reduce(out.float() * dout, "... q head d -> ... head q", "sum") * (1 - request.dropout_p)
    tokens = rows.shape[-1]
    if request.cu_seqlens_q is None:
        return torch.nn.functional.pad(rows, (0, -tokens % _ROWS))
    sequence, _ = locate_tokens(request.cu_seqlens_q, tokens)
    token = torch.arange(tokens, device=rows.device)
    padded = rows.new_zeros(rows.shape[0], tokens + _ROWS * batch_size(request.q, request.cu_seqlens_q))
    return padded.index_copy(1, token + _ROWS * sequence, rows.where(token < request.cu_seqlens_q[-1], 0))
