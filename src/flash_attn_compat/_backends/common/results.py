"""What an adapter does around a kernel that knows nothing of sinks, descales or padding tokens."""

import torch
from einops import rearrange
from torch import Tensor

from ..._core.attention.request import AnyCall, Gradients, Request, Result
from ..._core.attention.sequences import locate_tokens, padding_of
from .tensors import narrowed


def reads_lse(call: AnyCall) -> bool:
    return call.options.needs_lse or call.options.needs_grad or call.scores.s_aux is not None


def descaled_queries(request: Request) -> Tensor:
    """A kernel has one scale for all scores, so `qk_descale` goes into q. That is exact for a power of two."""
    if request.storage.qk_descale is None:
        return request.q
    return (request.q * _for_each_row(request, request.storage.qk_descale)).to(request.q.dtype)


def finished(request: Request, out: Tensor, lse: Tensor | None, seed: Tensor | None = None) -> Result:
    """The result, from a kernel's. `out` may be wider, must be zero for padding tokens, and may be overwritten.

    Where `reads_lse`, the LSE must be -inf for a query that sees no key. For padding tokens it may hold anything.
    """
    factor = None if request.storage.v_descale is None else _for_each_row(request, request.storage.v_descale)
    if lse is None or not reads_lse(request):
        lse = None
    else:
        padding = None
        if request.has_padding:
            padding = padding_of(request.q, request.layout.cu_seqlens_q, request.layout.seqused_q).unsqueeze(-2)
            lse = lse.masked_fill(padding, -torch.inf)
        if request.scores.s_aux is not None:
            share, lse = _fold_sinks(lse, request.scores.s_aux)
            factor = share if factor is None else share * factor
            lse = lse if padding is None else lse.masked_fill_(padding, -torch.inf)
        lse = lse.contiguous()
    out = out if factor is None else out.mul_(factor)
    return Result(narrowed(out, request.head_dim_v, request.q.dtype), lse, seed)


def finished_gradients(request: Request, dq: Tensor, dk: Tensor, dv: Tensor, dbias: Tensor | None = None) -> Gradients:
    """From a kernel's, which may be wider, in another dtype, or have their tokens packed."""
    pairs = (dq, request.q), (dk, request.k), (dv, request.v)
    dq, dk, dv = (narrowed(grad, x.shape[-1], x.dtype).view(x.shape) for grad, x in pairs)
    return Gradients(dq, dk, dv, None if dbias is None else dbias.to(request.scores.attn_bias))


def zero_padding(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Fills the tokens outside the offsets, which kernels leave unwritten."""
    return x if cu_seqlens is None else x.masked_fill_(padding_of(x, cu_seqlens).view(-1, 1, 1), 0)


def _fold_sinks(lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Adds a logit with no value to each head's softmax. Returns the weight that the keys keep, and the new LSE."""
    total = torch.logaddexp(lse, sinks.to(lse.dtype).unsqueeze(1))
    share = (lse - total).exp().where(lse != -torch.inf, 0)
    return rearrange(share, "... head q -> ... q head 1"), total


def _for_each_row(request: Request, descale: Tensor) -> Tensor:
    """From (B, Hk) to a factor of q or of the output."""
    factor = descale.float().repeat_interleave(request.heads // request.heads_k, 1).unsqueeze(-1)
    if request.layout.cu_seqlens_q is None:
        return factor.unsqueeze(1)
    return factor.index_select(0, locate_tokens(request.layout.cu_seqlens_q, len(request.q))[0])
