"""On a CPU, PyTorch's LayerNorm and Embedding add up the gradients of 16-bit parameters in 16 bits."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

_AFFECTED = nn.LayerNorm, nn.Embedding


def call(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, through fp32 copies of the parameters where their gradients would be wrong."""
    is_stock = not torch.compiler.is_compiling() and type(module) in _AFFECTED and "forward" not in vars(module)
    trained = [p for p in module.parameters() if p.requires_grad] if is_stock and torch.is_grad_enabled() else []
    if not (trained and x.is_cpu and trained[0].itemsize == 2):
        return module(x)
    twin: Any = copy(module)  # it shares the hooks
    twin._parameters = {name: p if p is None else p.float() for name, p in module._parameters.items()}
    return twin(x.float() if x.is_floating_point() else x).to(trained[0].dtype)
