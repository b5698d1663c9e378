"""From a Result to what a signature returns, or writes into the caller's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import check_device, check_dtype, check_tensor
from ..dispatch import torch_private
from ..dispatch.tensors import check_writable, overlap, runs_eagerly
from .new_tokens import NewTokens
from .op import ATTENTION
from .request import Request, out_shape


def fa2_lse(lse: Tensor | None) -> Tensor:
    """FA2 marks a row that sees no key with +inf."""
    assert lse is not None
    return lse.float().where(lse != -torch.inf, torch.inf)


def check_buffer(name: str, buffer: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    """For a tensor that the caller wants filled."""
    check_tensor(name, buffer)
    check_device(name, buffer, device)
    check_dtype(name, buffer, (dtype,))
    if buffer.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(buffer.shape)}; it must be {tuple(shape)}")
    if runs_eagerly((buffer,)):
        check_writable(name, buffer)
    elif not torch.compiler.is_compiling() and torch_private.is_zero_tensor(buffer):
        raise ValueError(f"{name} stands for zeros and has no memory to write to; pass a clone of it")


def check_output(out: Tensor, request: Request, new: NewTokens | None) -> None:
    """For `out=`. It is filled last, so whatever could stop that must be found before a cache is written."""
    check_buffer("out", out, out_shape(request.q, request.v), request.q.dtype, request.q.device)
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise ValueError("out is a leaf that requires a gradient; it cannot be written in place")
    inputs = {**ATTENTION.tensors(request), **({} if new is None else new.tensors())}
    if runs_eagerly((out, *inputs.values())):
        for field, x in inputs.items():
            if overlap(out, x):
                raise ValueError(f"out overlaps {request.label(field)}; it must have memory of its own")
        if new is not None and torch.is_grad_enabled() and any(x.requires_grad for x in (out, *inputs.values())):
            _check_recordable(out)


def _check_recordable(out: Tensor) -> None:
    """Autograd refuses to record a write to several kinds of view, and says so only when one is tried."""
    try:
        out[..., :0].copy_(out.new_empty(0, requires_grad=True))
    except RuntimeError as error:
        raise ValueError(f"out cannot be written in place while gradients are on: {error}") from None
