"""From a Result to what a signature returns, or writes into the caller's tensors."""

import torch
from torch import Tensor

from ..dispatch import torch_private
from ..dispatch.buffers import check_buffer, overlaps, shared_memory
from ..dispatch.tensors import runs_eagerly
from .op import ATTENTION
from .request import Request, out_shape
from .sequences import padding_of


def fa2_lse(lse: Tensor | None) -> Tensor:
    """FA2 marks a row that sees no key with +inf."""
    assert lse is not None
    return lse.float().where(lse != -torch.inf, torch.inf)


def fill(buffer: Tensor, result: Tensor, cu_seqlens: Tensor | None = None, seqused: Tensor | None = None) -> Tensor:
    """Copies the sequences' tokens into a buffer. As in flash-attn, the others keep what they held."""
    torch_private.guard_offsets(buffer)
    if seqused is None and (cu_seqlens is None or _covers(cu_seqlens, buffer)):
        return buffer.copy_(result)
    return buffer.copy_(buffer.where(padding_of(buffer, cu_seqlens, seqused)[..., None, None], result))


def _covers(cu_seqlens: Tensor, packed: Tensor) -> bool:
    """Whether it is known, without waiting for a device, that no token is padding."""
    if not (cu_seqlens.is_cpu and runs_eagerly((cu_seqlens,))):
        return False
    offsets = cu_seqlens.tolist()
    return offsets[0] == 0 and offsets[-1] == packed.shape[0]


def check_output(out: Tensor, request: Request) -> None:
    """For `out=`. It is filled last, so whatever could stop that must be found before a cache is written."""
    check_buffer("out", out, out_shape(request.q, request.v), request.q.dtype, request.q.device)
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise ValueError("out is a leaf that requires a gradient; it cannot be written in place")
    inputs = ATTENTION.tensors(request)
    if runs_eagerly((out,)):
        for _, field in overlaps({"out": out}, inputs):
            raise shared_memory("out", request.label(field))
        if (
            "k_new" in inputs
            and torch.is_grad_enabled()
            and any(getattr(x, "requires_grad", False) for x in (out, *inputs.values()))
        ):
            _check_recordable(out)


def _check_recordable(out: Tensor) -> None:
    """Autograd refuses to record a write to several kinds of view, and says so only when one is tried."""
    try:
        out[..., :0].copy_(out.new_empty(0, requires_grad=True))
    except RuntimeError as error:
        raise ValueError(f"out cannot be written in place while gradients are on: {error}") from None
