"""`ops.triton.layer_norm` under its name in flash-attn 2.3 and 2.4, when the calls had fewer arguments."""

from functools import partial
from typing import Any

from torch import Tensor

from . import layer_norm
from .layer_norm import RMSNorm, layer_norm_linear_fn

__all__ = ["RMSNorm", "layer_norm_fn", "layer_norm_linear_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, eps: float = 1e-6, **options: Any
) -> Any:
    """The later arguments changed their order between these releases, so they must come by keyword."""
    results = layer_norm.layer_norm_fn(x, weight, bias, residual, eps=eps, **options)
    return results[:-1] if options.get("return_dropout_mask") else results  # there was no x1, and so one mask


rms_norm_fn = partial(layer_norm_fn, is_rms_norm=True)
