"""On a CPU, PyTorch's LayerNorm and Embedding add up the gradients of 16-bit parameters in 16 bits."""

import torch
from torch import Tensor, nn


def call(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, through fp32 copies of the parameters where their gradients would be wrong."""
    if x.is_cpu and torch.is_grad_enabled() and type(module) in (nn.LayerNorm, nn.Embedding):
        own = dict(module.named_parameters(recurse=False))
        if any(p.requires_grad and p.dtype in (torch.float16, torch.bfloat16) for p in own.values()):
            exact = {name: p.float() for name, p in own.items()}
            out = torch.func.functional_call(module, exact, x.float() if x.is_floating_point() else x)
            return out.to(own["weight"].dtype)
    return module(x)
