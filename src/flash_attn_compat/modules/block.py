"""Transformer layers. Each `_cls` argument makes a submodule from `dim`, or for dropout from its probability.

`sequence_parallel` and `mark_shared_params` mark the norms' parameters for `utils.distributed`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..layers._fp32_sums import call
from ..ops.triton.layer_norm import RMSNorm, layer_norm_fn
from .mha import MHA
from .mlp import Mlp

__all__ = ["Block", "ParallelBlock"]
# Callers take these from here, because upstream's module happens to import them.
__all__ += ["MHA", "Mlp", "RMSNorm", "StochasticDepth", "layer_norm_fn"]

Factory = Callable[..., nn.Module]


class StochasticDepth(nn.Module):
    """Dropout of whole samples ("row") or of the whole batch ("batch"). Upstream takes it from torchvision."""

    def __init__(self, p: float, mode: str) -> None:
        super().__init__()
        if mode not in ("row", "batch"):
            raise ValueError(f"mode is {mode!r}; it must be 'row' or 'batch'")
        self.p, self.mode = p, mode

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        ones = input.new_ones(len(input) if self.mode == "row" else 1, *[1] * (input.dim() - 1))
        return input * nn.functional.dropout(ones, self.p)


class _Block(nn.Module):
    mixer: Any
    fused_dropout_add_ln: bool
    residual_in_fp32: bool

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)

    def _add_norm(
        self, x: Tensor, residual: Tensor | None, *norms: Any, x1: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Each norm of x + x1 + residual, then the sum."""
        if self.fused_dropout_add_ln and all(map(_can_fuse, norms)):
            results = [_fused(norm, x, x1, residual, self.residual_in_fp32) for norm in norms]
            return *(normed for normed, _ in results), results[0][1]
        total = x if residual is None else x + residual
        total = total if x1 is None else total + x1
        normed = [call(norm, total if norm.weight is None else total.to(norm.weight.dtype)) for norm in norms]
        return *normed, total.to(torch.promote_types(total.dtype, torch.float32)) if self.residual_in_fp32 else total

    def _mark_norms(self, **marks: bool) -> None:
        for name, parameter in self.named_parameters():
            if name.startswith(("norm1.", "norm2.")):
                vars(parameter).update({mark: True for mark, wanted in marks.items() if wanted})


def _can_fuse(norm: nn.Module) -> bool:
    return isinstance(norm, (nn.LayerNorm, RMSNorm)) and norm.weight is not None


def _fused(norm: Any, x: Tensor, x1: Tensor | None, residual: Tensor | None, in_fp32: bool) -> tuple[Tensor, Tensor]:
    return layer_norm_fn(
        x, norm.weight, norm.bias, residual, x1, eps=norm.eps, prenorm=True, residual_in_fp32=in_fp32,
        zero_centered_weight=getattr(norm, "zero_centered_weight", False), is_rms_norm=isinstance(norm, RMSNorm),
    )  # fmt: skip


class Block(_Block):
    """A mixer, such as attention, and then an MLP, which `nn.Identity` leaves out.

    With `prenorm`, each half starts by adding its input to the residual stream and normalising the sum. The block
    returns (the MLP's output, the stream), and the next block or the final norm adds them. Without it, each half ends
    with the sum and the norm, and `return_residual` says that the mixer and the MLP return (output, input).
    """

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory | None = None,
        mlp_cls: Factory | None = None,
        norm_cls: Factory = nn.LayerNorm,
        dropout_cls: Factory = nn.Dropout,
        prenorm: bool = True,
        resid_dropout1: float = 0.0,
        resid_dropout2: float = 0.0,
        drop_path1: float = 0.0,
        drop_path2: float = 0.0,
        fused_dropout_add_ln: bool = False,
        return_residual: bool = False,
        residual_in_fp32: bool = False,
        sequence_parallel: bool = False,
        mark_shared_params: bool = False,
    ) -> None:
        super().__init__()
        if residual_in_fp32 and not prenorm:
            raise ValueError("residual_in_fp32 cannot be used with prenorm=False, which has no residual stream")
        self.prenorm, self.fused_dropout_add_ln = prenorm, fused_dropout_add_ln
        self.return_residual, self.residual_in_fp32 = return_residual, residual_in_fp32
        self.mixer = MHA(dim, dim // 64) if mixer_cls is None else mixer_cls(dim)
        self.dropout1, self.drop_path1 = dropout_cls(resid_dropout1), StochasticDepth(drop_path1, "row")
        self.norm1 = norm_cls(dim)
        self.mlp = Mlp(dim) if mlp_cls is None else mlp_cls(dim)
        if not isinstance(self.mlp, nn.Identity):
            self.dropout2, self.drop_path2 = dropout_cls(resid_dropout2), StochasticDepth(drop_path2, "row")
            self.norm2 = norm_cls(dim)
        self._mark_norms(_sequence_parallel=sequence_parallel, _shared_params=mark_shared_params)

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        mixer_subset: Any = None,
        mixer_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """`mixer_subset` indexes the tokens to go on with, for a mixer that takes it."""
        x, options = hidden_states, dict(mixer_kwargs or {})
        if not self.prenorm:
            for name, value in ("residual", residual), ("mixer_subset", mixer_subset):
                if value is not None:
                    raise ValueError(f"{name} cannot be used with prenorm=False")
            return self._postnorm(x, options)
        x, residual = self._add_norm(self.drop_path1(self.dropout1(x)), residual, self.norm1)
        if mixer_subset is not None:
            options["mixer_subset"], residual = mixer_subset, residual[:, mixer_subset]
        x = self.mixer(x, **options)
        if isinstance(self.mlp, nn.Identity):
            return x, residual
        x, residual = self._add_norm(self.drop_path2(self.dropout2(x)), residual, self.norm2)
        return self.mlp(x), residual

    def _postnorm(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        out, x = self.mixer(x, **options) if self.return_residual else (self.mixer(x, **options), x)
        x = self._add_norm(self.drop_path1(self.dropout1(out)), x, self.norm1)[0]
        if isinstance(self.mlp, nn.Identity):
            return x
        out, x = self.mlp(x) if self.return_residual else (self.mlp(x), x)
        return self._add_norm(self.drop_path2(self.dropout2(out)), x, self.norm2)[0]


class ParallelBlock(_Block):
    """A mixer and an MLP side by side, as in GPT-J and PaLM. With `tied_norm` they share one norm."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory | None = None,
        mlp_cls: Factory | None = None,
        norm_cls: Factory = nn.LayerNorm,
        dropout_cls: Factory = nn.Dropout,
        resid_dropout1: float = 0.0,
        resid_dropout2: float = 0.0,
        tied_norm: bool = False,
        fused_dropout_add_ln: bool = False,
        residual_in_fp32: bool = False,
        sequence_parallel: bool = False,
        mark_shared_params: bool = False,
    ) -> None:
        super().__init__()
        self.tied_norm, self.fused_dropout_add_ln = tied_norm, fused_dropout_add_ln
        self.residual_in_fp32 = residual_in_fp32
        self.mixer = MHA(dim, dim // 64) if mixer_cls is None else mixer_cls(dim)
        self.dropout1, self.norm1 = dropout_cls(resid_dropout1), norm_cls(dim)
        self.mlp = Mlp(dim) if mlp_cls is None else mlp_cls(dim)
        self.dropout2 = dropout_cls(resid_dropout2)
        if not tied_norm:
            self.norm2 = norm_cls(dim)
        self._mark_norms(_sequence_parallel=sequence_parallel, _shared_params=mark_shared_params)

    def forward(
        self,
        hidden_states1: Tensor,
        hidden_states2: Tensor | None = None,
        residual: Tensor | None = None,
        mixer_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Takes and returns the mixer's output, the MLP's, and the residual stream that they have yet to join."""
        x = self.dropout1(hidden_states1)
        x1 = None if hidden_states2 is None else self.dropout2(hidden_states2)
        norms = [self.norm1] if self.tied_norm else [self.norm1, self.norm2]
        *normed, residual = self._add_norm(x, residual, *norms, x1=x1)
        return self.mixer(normed[0], **(mixer_kwargs or {})), self.mlp(normed[-1]), residual
