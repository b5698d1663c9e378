"""The forward and the backward pass as two calls, for code that does its own autograd, such as ring attention."""

import torch
from einops import reduce
from torch import Tensor

from ..checks import FLOATS, check_dtype
from ..dispatch.buffers import check_buffer, overlaps, shared_memory
from ..dispatch.fields import replaced
from ..dispatch.tensors import check_readable, runs_eagerly
from .dropout_mask import dropout_mask
from .features import without_gradient
from .op import ATTENTION, sharding_of
from .outputs import fa2_lse, fill
from .request import Request, Saved, batch_size, compute_dtype
from .sequences import locate_tokens, padding_of

_ROWS = 128  # upstream pads each sequence's rows of softmax_d
_SHOWN = torch.uint64  # the dtype that marks the rng_state of a forward pass which returned its dropout mask


def forward_pass(request: Request, return_softmax: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """FA2's (out, softmax_lse, S_dmask, rng_state)."""
    shows_mask = bool(return_softmax and request.scores.dropout_p)
    request = _routed_alike(request, shows_mask)
    out, lse, drawn = ATTENTION.run(request)
    if request.scores.seed is None:
        return out, fa2_lse(lse), out.new_empty(0), torch.zeros(2, dtype=torch.int64, device=out.device)
    if shows_mask:
        return out, fa2_lse(lse), dropout_mask(request), request.scores.seed.view(_SHOWN)
    return out, fa2_lse(lse), out.new_empty(0), request.scores.seed if drawn is None else drawn


def backward_pass(
    request: Request,
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    buffers: tuple[Tensor | None, ...],
    zeroes_padding: bool = False,
) -> tuple[list[Tensor], Tensor]:
    """Fills those of the buffers (dq, dk, dv) that are given. Returns the gradients and upstream's softmax_d."""
    state = request.scores.seed
    if isinstance(state, Tensor) and state.dtype is _SHOWN:
        request = _routed_alike(
            replaced(request, seed=state.view(torch.int64)), shows_mask=request.scores.dropout_p > 0
        )
    else:
        request = _routed_alike(request, shows_mask=False)
    request = replaced(request, needs_grad=True)
    for name, tensor in ("dout", dout), ("out", out), ("softmax_lse", lse):
        check_readable(name, tensor)
    if sharding_of(request, dout, out, lse, *buffers) is not None:
        raise TypeError("q is a DTensor; the separate backward pass takes local tensors, so pass each one's to_local()")
    check_dtype("softmax_lse", lse, FLOATS[2:])
    _check_buffers(request, buffers)
    with torch.no_grad():
        lse = lse.to(compute_dtype(request.q)).where(lse != torch.inf, -torch.inf)
        gradients = ATTENTION.differentiate(Saved(out, lse, dout), request)
        softmax_d = _softmax_d(request, out, dout)  # first, because a buffer may share memory with dout
        layout = request.layout
        tokens = (layout.cu_seqlens_q, layout.seqused_q), *[(layout.cu_seqlens_k, layout.seqused_k)] * 2
        filled = [
            x if buffer is None else fill(buffer, x, *(() if zeroes_padding else used))
            for buffer, x, used in zip(buffers, gradients, tokens, strict=True)
        ]
    return filled, softmax_d


def _check_buffers(request: Request, buffers: tuple[Tensor | None, ...]) -> None:
    given = {}
    for name, buffer, x in zip(("dq", "dk", "dv"), buffers, (request.q, request.k, request.v), strict=True):
        if buffer is not None:
            check_buffer(name, buffer, x.shape, x.dtype, x.device)
            given[name] = buffer
    if runs_eagerly(given.values()):
        for first, second in overlaps(given):
            raise shared_memory(second, first)


def _routed_alike(request: Request, shows_mask: bool) -> Request:
    """The two calls are routed separately, and only the kernel that drew a dropout mask can repeat it.

    So with dropout both get the same facts, among them `deterministic`, which only the backward call takes.
    """
    if not request.scores.dropout_p:
        return replaced(request, needs_lse=True, seed=None)
    training = not without_gradient(request)
    return replaced(request, needs_lse=True, needs_grad=training, deterministic=True, needs_dropout_mask=shows_mask)


def _softmax_d(request: Request, out: Tensor, dout: Tensor) -> Tensor:
    rows = reduce(out.float() * dout, "... q head d -> ... head q", "sum") * (1 - request.scores.dropout_p)
    tokens = rows.shape[-1]
    if request.layout.cu_seqlens_q is None:
        return torch.nn.functional.pad(rows, (0, -tokens % _ROWS))
    sequence, _ = locate_tokens(request.layout.cu_seqlens_q, tokens)
    token = torch.arange(tokens, device=rows.device)
    padded = rows.new_zeros(rows.shape[0], tokens + _ROWS * batch_size(request.q, request.layout.cu_seqlens_q))
    rows = rows.masked_fill(padding_of(out, request.layout.cu_seqlens_q), 0)
    return padded.index_add(1, token + _ROWS * sequence, rows)
