"""The `dropout_layer_norm` extension. Tensors are (rows, hidden_size).

x is the sum that is normalised, and z is the result. A subset gives, for each row of x, its row in x0 or in z counted
from 1, or 0 if it has none. The backward passes return None for the original's partial sums, which are its scratch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....._core.attention.request import compute_dtype


class _Moments(NamedTuple):
    mu: Tensor  # (rows,)
    rsigma: Tensor
    is_rms_norm: bool

    def normalized(self, x: Tensor) -> Tensor:
        return (x if self.is_rms_norm else x - self.mu.unsqueeze(1)) * self.rsigma.unsqueeze(1)

    def backward(self, normalized: Tensor, grad: Tensor, dx: Tensor | None) -> Tensor:
        """The gradient of x, from that of `normalized` and the one that x has as an output."""
        along = normalized * (grad * normalized).mean(1, keepdim=True)
        grad = (grad - along - (0 if self.is_rms_norm else grad.mean(1, keepdim=True))) * self.rsigma.unsqueeze(1)
        return grad if dx is None else grad + dx


@torch.no_grad()
def dropout_add_ln_fwd(
    x0: Tensor, residual: Tensor | None, gamma: Tensor, beta_: Tensor | None, rowscale_: Tensor | None,
    colscale_: Tensor | None, x0_subset_: Tensor | None, z_subset_: Tensor | None, dropout_p: float, epsilon: float,
    rowscale_const: float, z_numrows: int, gen_: torch.Generator | None, residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> list[Tensor | None]:  # fmt: skip
    """Returns z, x, the dropout mask, mu and rsigma. x is None if it would be x0."""
    mask = _draw(x0, dropout_p, gen_)
    x = _dropped(x0, mask, dropout_p)
    if colscale_ is not None:
        x = x * colscale_
    if rowscale_ is not None:
        x = x * rowscale_.unsqueeze(1)
    if x0_subset_ is not None:
        x = _spread(x, x0_subset_) * rowscale_const
    if residual is not None:
        x = x + residual
    moments = _moments(x, epsilon, is_rms_norm)
    z = _affine(moments.normalized(x), gamma, beta_).to(x0.dtype)
    if z_subset_ is not None:
        z = _collected(z, z_subset_, z_numrows)
    total = _as_output(x, x0, residual, residual_in_fp32, mask, rowscale_, colscale_, x0_subset_)
    return [z, total, mask, moments.mu, moments.rsigma]


@torch.no_grad()
def dropout_add_ln_bwd(
    dz: Tensor, dx_: Tensor | None, x: Tensor, x0_: Tensor | None, dmask_: Tensor | None, mu: Tensor, rsigma: Tensor,
    gamma: Tensor, rowscale_: Tensor | None, colscale_: Tensor | None, x0_subset_: Tensor | None,
    z_subset_: Tensor | None, dropout_p: float, rowscale_const: float, x0_numrows: int, has_residual: bool,
    is_rms_norm: bool = False,
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of x0, residual, gamma and beta, two Nones, and with `colscale_` its gradient and another None."""
    moments = _Moments(mu, rsigma, is_rms_norm)
    normalized = moments.normalized(x)
    grad, dgamma, dbeta = _affine_backward(normalized, gamma, dz if z_subset_ is None else _spread(dz, z_subset_))
    grad = moments.backward(normalized, grad, dx_)
    rest = [grad.to(x.dtype, copy=True) if has_residual else None, dgamma, dbeta, None, None]
    if x0_subset_ is not None:
        grad = _collected(grad, x0_subset_, x0_numrows) * rowscale_const
    if rowscale_ is not None:
        grad = grad * rowscale_.unsqueeze(1)
    grad = _dropped(grad, dmask_, dropout_p)
    if colscale_ is None:
        return [grad.to(dz.dtype), *rest]
    if x0_ is None:
        raise ValueError("x0_ is None; the gradient of colscale_ needs it")
    return [(grad * colscale_).to(dz.dtype), *rest, (grad * x0_).sum(0).to(colscale_.dtype), None]


@torch.no_grad()
def dropout_add_ln_parallel_residual_fwd(
    x0: Tensor, x1_: Tensor | None, residual: Tensor | None, gamma0: Tensor, beta0_: Tensor | None,
    gamma1_: Tensor | None, beta1_: Tensor | None, dropout_p: float, epsilon: float, gen_: torch.Generator | None,
    residual_in_fp32: bool = False, is_rms_norm: bool = False,
) -> list[Tensor | None]:  # fmt: skip
    """Returns z0, z1, x, the two dropout masks, mu and rsigma."""
    mask0, mask1 = _draw(x0, dropout_p, gen_), None if x1_ is None else _draw(x1_, dropout_p, gen_)
    x = _dropped(x0, mask0, dropout_p)
    if x1_ is not None:
        x = x + _dropped(x1_, mask1, dropout_p)
    if residual is not None:
        x = x + residual
    moments = _moments(x, epsilon, is_rms_norm)
    normalized = moments.normalized(x)
    z0 = _affine(normalized, gamma0, beta0_).to(x0.dtype)
    z1 = None if gamma1_ is None else _affine(normalized, gamma1_, beta1_).to(x0.dtype)
    return [z0, z1, _as_output(x, x0, residual, residual_in_fp32, mask0, x1_), mask0, mask1, moments.mu, moments.rsigma]


@torch.no_grad()
def dropout_add_ln_parallel_residual_bwd(
    dz0: Tensor, dz1_: Tensor | None, dx_: Tensor | None, x: Tensor, dmask0_: Tensor | None, dmask1_: Tensor | None,
    mu: Tensor, rsigma: Tensor, gamma0: Tensor, gamma1_: Tensor | None, dropout_p: float, has_x1: bool,
    has_residual: bool, is_rms_norm: bool = False,
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of x0, x1, residual, gamma0, beta0, gamma1 and beta1, and four Nones."""
    moments = _Moments(mu, rsigma, is_rms_norm)
    normalized = moments.normalized(x)
    grad, dgamma0, dbeta0 = _affine_backward(normalized, gamma0, dz0)
    dgamma1 = dbeta1 = None
    if gamma1_ is not None and dz1_ is not None:
        grad1, dgamma1, dbeta1 = _affine_backward(normalized, gamma1_, dz1_)
        grad = grad + grad1
    grad = moments.backward(normalized, grad, dx_)
    dx0 = _dropped(grad, dmask0_, dropout_p).to(dz0.dtype)
    dx1 = _dropped(grad, dmask1_, dropout_p).to(dz0.dtype, copy=True) if has_x1 else None
    dresidual = grad.to(x.dtype, copy=True) if has_residual else None
    return [dx0, dx1, dresidual, dgamma0, dbeta0, dgamma1, dbeta1, None, None, None, None]


def _draw(x: Tensor, dropout_p: float, generator: torch.Generator | None) -> Tensor | None:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be at least 0 and less than 1")
    return torch.empty_like(x, dtype=torch.uint8).bernoulli_(1 - dropout_p, generator=generator) if dropout_p else None


def _dropped(x: Tensor, mask: Tensor | None, dropout_p: float) -> Tensor:
    x = x.to(compute_dtype(x))
    return x if mask is None or not dropout_p else x.where(mask != 0, 0) / (1 - dropout_p)


def _moments(x: Tensor, epsilon: float, is_rms_norm: bool) -> _Moments:
    mu = x.mean(1)
    spread = (x if is_rms_norm else x - mu.unsqueeze(1)).square().mean(1)
    return _Moments(mu, (spread + epsilon).rsqrt(), is_rms_norm)


def _affine(normalized: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return normalized * gamma if beta is None else normalized * gamma + beta


def _affine_backward(normalized: Tensor, gamma: Tensor, dz: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dz = dz.to(normalized.dtype)
    return dz * gamma, (dz * normalized).sum(0).to(gamma.dtype), dz.sum(0).to(gamma.dtype)


def _as_output(x: Tensor, x0: Tensor, residual: Tensor | None, in_fp32: bool, *others: Tensor | None) -> Tensor | None:
    """In the dtype of the residual stream. `others` are the remaining arguments that would make x differ from x0."""
    if residual is not None:
        return x.to(residual.dtype)
    dtype = x.dtype if in_fp32 else x0.dtype
    return None if dtype == x0.dtype and all(other is None for other in others) else x.to(dtype)


def _spread(rows: Tensor, subset: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 1, 0))[subset]


def _collected(rows: Tensor, subset: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count + 1, rows.shape[1]).index_add_(0, subset, rows)[1:]
