"""The `fused_dense_lib` extension. Its activation is GELU's tanh approximation, or ReLU. `heuristic` is ignored."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .....ops.activations import gelu_bwd, gelu_fwd


@torch.no_grad()
def linear_bias_wgrad(input: Tensor, d_output: Tensor, has_d_bias: bool) -> list[Tensor | None]:
    """The gradients of a linear layer's weight and bias."""
    return [d_output.T @ input, d_output.sum(0, dtype=d_output.dtype) if has_d_bias else None]


@torch.no_grad()
def linear_act_forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, is_gelu: bool, save_pre_act: bool, heuristic: int
) -> list[Tensor]:
    """The activated output, and on request what `bias_act_linear_dgrad_bgrad` needs."""
    pre_act = F.linear(input, weight, bias)
    output = gelu_fwd(pre_act) if is_gelu else pre_act.relu()
    return [output, pre_act] if save_pre_act else [output]


@torch.no_grad()
def bias_act_linear_dgrad_bgrad(
    weight: Tensor, d_output: Tensor, pre_act: Tensor, is_gelu: bool, heuristic: int
) -> list[Tensor]:
    """Goes back through the second layer and the activation. Returns the gradients of `pre_act` and of its bias."""
    grad = d_output @ weight
    grad = gelu_bwd(grad, pre_act) if is_gelu else grad.where(pre_act > 0, 0)
    return [grad, grad.sum(0, dtype=grad.dtype)]
