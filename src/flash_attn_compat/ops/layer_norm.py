"""Dropout, the residual sum and LayerNorm in one call, under the names of upstream's CUDA extension.

The `Fn` classes hold the computation, because callers use their `apply`, and `rms_norm` is the same with a flag.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import INDICES, check_dtype, check_tensor
from ._blocks import cast, is_readable, wide
from ._norm import check_input, dropout_add, normalize

__all__ = [
    "DropoutAddLayerNorm",
    "DropoutAddLayerNormFn",
    "DropoutAddLayerNormParallelResidualFn",
    "DropoutAddLayerNormSubsetFn",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "dropout_add_layer_norm_subset",
    "layer_norm",
]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """LayerNorm over the last axis. The result has x's dtype, whatever the weight's."""
    return normalize(dropout_add(x), weight, bias, epsilon, False)[0]


def dropout_add_layer_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """LayerNorm of dropout(x0 * rowscale * layerscale) + residual.

    Returns the result, then the sum with `prenorm`, then the uint8 mask of kept elements with `return_dropout_mask`.
    The sum has the dtype of `residual`, or without one, fp32 if `residual_in_fp32` and else x0's.
    """
    return DropoutAddLayerNormFn.apply(
        x0, residual, weight, bias, rowscale, layerscale, dropout_p, epsilon,
        residual_in_fp32=residual_in_fp32, prenorm=prenorm, return_dmask=return_dropout_mask,
    )  # fmt: skip


def dropout_add_layer_norm_subset(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    layerscale: Tensor | None = None,
    x0_subset: Tensor | None = None,
    out_subset: Tensor | None = None,
    rowscale_const: float = 1.0,
    out_numrows: int = 0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`dropout_add_layer_norm` for stochastic depth, where x0 and the result hold only the surviving rows.

    For each row of the residual stream, `x0_subset` gives its row in x0, and `out_subset` its row among the
    `out_numrows` of the result. Both count from 1, and 0 means none. `rowscale_const` multiplies x0.
    """
    return DropoutAddLayerNormSubsetFn.apply(
        x0, residual, weight, bias, layerscale, x0_subset, out_subset, dropout_p, epsilon, rowscale_const, out_numrows,
        residual_in_fp32=residual_in_fp32, prenorm=prenorm, return_dmask=return_dropout_mask,
    )  # fmt: skip


def dropout_add_layer_norm_parallel_residual(
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`dropout_add_layer_norm` with two inputs, two results and two masks. Without `weight1`, the second is None."""
    return DropoutAddLayerNormParallelResidualFn.apply(
        x0, x1, residual, weight0, bias0, weight1, bias1, dropout_p, epsilon,
        residual_in_fp32=residual_in_fp32, prenorm=prenorm, return_dmask=return_dropout_mask,
    )  # fmt: skip


class _DropoutAddNorm(nn.Module):
    _is_rms_norm = False
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None if self._is_rms_norm else nn.Parameter(torch.empty_like(self.weight)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        return DropoutAddLayerNormFn.apply(
            x0, residual, self.weight, self.bias, None, None, self.p if self.training else 0.0, self.eps,
            residual_in_fp32=self.residual_in_fp32, prenorm=self.prenorm, is_rms_norm=self._is_rms_norm,
        )  # fmt: skip


class DropoutAddLayerNorm(_DropoutAddNorm):
    pass


class DropoutAddLayerNormFn:
    @staticmethod
    def apply(
        x0: Tensor,
        residual: Tensor | None,
        gamma: Tensor,
        beta: Tensor | None,
        rowscale: Tensor | None,
        colscale: Tensor | None,
        dropout_p: float,
        epsilon: float,
        residual_in_fp32: bool = False,
        prenorm: bool = False,
        is_rms_norm: bool = False,
        return_dmask: bool = False,
    ) -> Any:
        terms = dropout_add(
            x0, residual, dropout_p, residual_in_fp32, rowscale=rowscale, layerscale=colscale, name="x0"
        )
        out, stream = normalize(terms, gamma, beta, epsilon, is_rms_norm, prenorm)
        return _results([out], stream, [terms.mask] if return_dmask else [], x0)


class DropoutAddLayerNormSubsetFn:
    @staticmethod
    def apply(
        x0: Tensor,
        residual: Tensor | None,
        gamma: Tensor,
        beta: Tensor | None,
        colscale: Tensor | None,
        x0_subset: Tensor | None,
        out_subset: Tensor | None,
        dropout_p: float,
        epsilon: float,
        rowscale_const: float,
        out_numrows: int,
        residual_in_fp32: bool = False,
        prenorm: bool = False,
        is_rms_norm: bool = False,
        return_dmask: bool = False,
    ) -> Any:
        check_input("x0", x0)
        hidden_size, shape = x0.shape[-1], (-1, *x0.shape[1:])
        dropped = dropout_add(cast(x0, wide(x0.dtype)) * rowscale_const, None, dropout_p, layerscale=colscale)
        x = dropped.x
        if x0_subset is not None:
            rows = nn.functional.pad(x.reshape(-1, hidden_size), (0, 0, 1, 0))
            x = rows.index_select(0, _subset("x0_subset", x0_subset, len(rows) - 1)).view(shape)
        terms = dropout_add(x, residual)._replace(dtype=x0.dtype)
        if residual is None and not residual_in_fp32:
            terms = terms._replace(stream_dtype=x0.dtype)
        out, stream = normalize(terms, gamma, beta, epsilon, is_rms_norm, prenorm)
        if out_subset is not None:
            places, rows = _subset("out_subset", out_subset, out_numrows), out.reshape(-1, hidden_size)
            if len(places) != len(rows):
                raise ValueError(f"out_subset has {len(places)} entries; it must have one for each row, {len(rows)}")
            out = rows.new_zeros(1 + out_numrows, hidden_size).index_add(0, places, rows)[1:].view(shape)
        return _results([out], stream, [dropped.mask] if return_dmask else [], x0)


class DropoutAddLayerNormParallelResidualFn:
    @staticmethod
    def apply(
        x0: Tensor,
        x1: Tensor | None,
        residual: Tensor | None,
        gamma0: Tensor,
        beta0: Tensor | None,
        gamma1: Tensor | None,
        beta1: Tensor | None,
        dropout_p: float,
        epsilon: float,
        residual_in_fp32: bool = False,
        prenorm: bool = False,
        is_rms_norm: bool = False,
        return_dmask: bool = False,
    ) -> Any:
        terms, out1 = dropout_add(x0, residual, dropout_p, residual_in_fp32, x1=x1, name="x0"), None
        out0, stream = normalize(terms, gamma0, beta0, epsilon, is_rms_norm, prenorm, names=("weight0", "bias0"))
        if gamma1 is not None:
            out1, _ = normalize(terms, gamma1, beta1, epsilon, is_rms_norm, names=("weight1", "bias1"))
        elif beta1 is not None:
            raise ValueError("bias1 is given without weight1; a second norm needs its weight")
        return _results([out0, out1], stream, [terms.mask, terms.mask1] if return_dmask else [], x0)


def _results(results: list[Tensor | None], residual: Tensor | None, masks: list[Tensor | None], x0: Tensor) -> Any:
    if residual is not None:
        results.append(residual)
    results += [torch.ones_like(x0, dtype=torch.uint8) if mask is None else mask.to(torch.uint8) for mask in masks]
    return results[0] if len(results) == 1 else tuple(results)


def _subset(name: str, subset: Tensor, rows: int) -> Tensor:
    check_tensor(name, subset)
    check_dtype(name, subset, INDICES)
    if is_readable(subset) and ((subset < 0) | (subset > rows)).any():
        raise ValueError(f"{name} holds {int(subset.min())} to {int(subset.max())}; it must hold 0 to {rows}")
    return subset.flatten()
