"""Activation functions. GELU here is the tanh approximation. Each `_bwd` takes the output's gradient, g."""

import torch
from torch import Tensor
from torch.nn import functional as F

__all__ = [
    "FastGeLUFunction",
    "GeLUFunction",
    "SwiGLUFunction",
    "bias_gelu",
    "bias_gelu_back",
    "bias_gelu_impl",
    "fast_gelu_impl",
    "gelu_bwd",
    "gelu_fwd",
    "relu_bwd",
    "sqrelu_bwd",
    "sqrelu_fwd",
    "swiglu",
    "swiglu_bwd",
    "swiglu_fwd",
]


def gelu_fwd(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.gelu_backward(g.to(x.dtype), x, approximate="tanh")


def bias_gelu(y: Tensor, bias: Tensor) -> Tensor:
    return gelu_fwd(y + bias).to(y.dtype)


def bias_gelu_back(g: Tensor, y: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of y (batch, features) and of bias."""
    gradient = gelu_bwd(g, y + bias)
    return gradient.to(y.dtype), gradient.sum(0, dtype=bias.dtype)


def relu_bwd(g: Tensor, x: Tensor) -> Tensor:
    below_zero = -torch.finfo(x.dtype).tiny * torch.finfo(x.dtype).eps  # upstream passes the gradient at 0
    return torch.ops.aten.threshold_backward(g.to(x.dtype), x, below_zero)


def sqrelu_fwd(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive  # autocast would widen a power to fp32


def sqrelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return (x.relu() * g * 2).to(x.dtype)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """silu(x) * y, so x is the gate. In fp16, the products on the way to the gradients could overflow."""
    return (F.silu(x.float()) * y).half() if x.dtype == y.dtype == torch.float16 else F.silu(x) * y


def swiglu_bwd(x: Tensor, y: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x and of y."""
    if x.dtype == torch.float16:
        dx, dy = swiglu_bwd(x.float(), y.float(), g.float())
        return dx.to(x.dtype), dy.to(y.dtype)
    return torch.ops.aten.silu_backward(g * y, x), F.silu(x) * g


bias_gelu_impl, fast_gelu_impl, swiglu_fwd = bias_gelu, gelu_fwd, swiglu


# Upstream's autograd functions, for callers of `.apply`. PyTorch differentiates ours by itself.
class GeLUFunction:
    apply = staticmethod(bias_gelu)


class FastGeLUFunction:
    apply = staticmethod(gelu_fwd)


class SwiGLUFunction:
    apply = staticmethod(swiglu)
