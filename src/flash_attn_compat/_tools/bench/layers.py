"""The norms and the loss, forward and backward, beside the plain `torch.nn.functional` calls."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...losses.cross_entropy import CrossEntropyLoss
from ...ops.triton.layer_norm import layer_norm_fn
from .peers import Peer
from .shapes import Shape
from .workloads import Workload

PEER = "torch.nn.functional"
ABOUT = "{shape.tokens} tokens of {shape.heads} x {shape.head_dim} channels, {shape.dtype_name}, with backward"
_EPS = 1e-5


def norm(shape: Shape, rms: bool) -> Workload:
    """The sum with a residual, then the norm, over heads * head_dim channels."""
    width = shape.heads * shape.head_dim
    inputs = shape.random(shape.tokens, width), shape.random(shape.tokens, width), shape.random(width)
    plain = partial(F.rms_norm if rms else F.layer_norm, normalized_shape=(width,), eps=_EPS)
    return _with_backward(
        lambda x, residual, weight: layer_norm_fn(x, weight, None, residual, eps=_EPS, is_rms_norm=rms),
        lambda x, residual, weight: plain(x + residual, weight=weight),
        inputs,
        shape.random(shape.tokens, width),
    )


def loss(shape: Shape) -> Workload:
    """Over a vocabulary of heads * head_dim."""
    vocab_size = shape.heads * shape.head_dim
    labels = torch.randint(vocab_size, (shape.tokens,), device=shape.device)
    logits = shape.random(shape.tokens, vocab_size)
    return _with_backward(
        partial(CrossEntropyLoss(), target=labels), partial(F.cross_entropy, target=labels), (logits,)
    )


def _with_backward(
    ours: Callable[..., Tensor], theirs: Callable[..., Tensor], inputs: tuple[Tensor, ...], dout: Tensor | None = None
) -> Workload:
    leaves = [x.requires_grad_() for x in inputs]

    def step(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, dout)

    return Workload(partial(step, ours), {PEER: lambda: Peer(partial(step, theirs))})
