"""The norms, the rotary embedding and the loss, forward and backward, beside plain PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.rotary import apply_rotary_emb, rotate_half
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


def rotary(shape: Shape) -> Workload:
    """The peer is transformers' formula, which rounds each of its three steps."""
    x = shape.random(shape.batch, shape.tokens, shape.heads, shape.head_dim)
    angles = shape.random(shape.tokens, shape.head_dim // 2)
    ours = partial(apply_rotary_emb, cos=angles.cos(), sin=angles.sin())
    cos, sin = (table.repeat(1, 2)[:, None] for table in (angles.cos(), angles.sin()))
    return _with_backward(ours, lambda x: x * cos + rotate_half(x) * sin, (x,), shape.random(*x.shape))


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
        # The weight's gradient is not compared, because PyTorch's LayerNorm sums it in 16 bits on a CPU.
        return out.detach(), torch.autograd.grad(out, leaves, dout)[0]

    return Workload(partial(step, ours), {PEER: lambda: Peer(partial(step, theirs))})
