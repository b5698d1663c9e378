"""From flash-linear-attention's arguments to one Request, and from its Result back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import check_device, check_shape, check_tensor, number
from ..dispatch.router import current_pin
from ..dispatch.tensors import autocast_dtype, autocast_to, check_readable, runs_eagerly
from .op import DELTA_RULE
from .request import Request


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    *,
    l2norm: bool,
    recurrent: bool,
    beta_sigmoid: bool,
    allow_neg_eigval: bool,
    state_v_first: bool,
    backend: str | None,
    cu_seqlens_cpu: Tensor | None = None,
    use_graph: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    transpose_state_layout: bool = False,
    **unknown: Any,
) -> tuple[Tensor, Tensor | None]:
    if unknown:
        raise TypeError(f"got an unexpected keyword argument {next(iter(unknown))!r}")
    for name, value in ("q", q), ("k", k), ("v", v):
        check_tensor(name, value)
    for name, optional in ("g", g), ("beta", beta), ("initial_state", initial_state), ("cu_seqlens", cu_seqlens):
        if optional is not None:
            check_tensor(name, optional)
    if cu_seqlens_cpu is not None:
        check_tensor("cu_seqlens_cpu", cu_seqlens_cpu)
        if cu_seqlens is None:
            raise ValueError("cu_seqlens_cpu needs cu_seqlens, which is None")
        cu_seqlens_cpu = cu_seqlens_cpu if runs_eagerly((q, cu_seqlens_cpu)) else None
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = autocast_to(dtype, "q", q), autocast_to(dtype, "k", k), autocast_to(dtype, "v", v)

    if use_gate_in_kernel:
        g = _gate(g, A_log, dt_bias)
    elif A_log is not None or dt_bias is not None:
        raise ValueError("A_log and dt_bias need use_gate_in_kernel=True")
    g = v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    if beta_sigmoid:
        check_readable("beta", beta)
        beta = _widen(beta).sigmoid() * (2 if allow_neg_eigval else 1)
    elif allow_neg_eigval:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")

    v_first = state_v_first or transpose_state_layout
    if v_first and initial_state is not None and q.dim() == v.dim() == 4:
        sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
        axes = {"sequences": sequences, "heads": v.shape[2], "head_dim_v": v.shape[3], "head_dim": q.shape[3]}
        check_readable("initial_state", initial_state)
        check_shape("initial_state", initial_state, **axes)
        initial_state = initial_state.mT
    if scale is None:
        scale = q.shape[-1] ** -0.5 if q.dim() and q.shape[-1] else 1.0
    request = Request(
        q, k, v, g=g, beta=beta, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=number("scale", scale),
        l2norm=bool(l2norm), output_final_state=bool(output_final_state), recurrent=recurrent,
        backend=current_pin(backend), cu_seqlens_cpu=cu_seqlens_cpu, use_graph=bool(use_graph),
    )  # fmt: skip
    out, state = DELTA_RULE.run(request)
    if state is None or not output_final_state:
        return out, None
    return out, state.mT.contiguous() if v_first else state


def refuse(**arguments: Any) -> None:
    """For flash-linear-attention's arguments that change the result and that no backend here implements."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is not supported; it needs flash-linear-attention itself")


def _gate(g: Any, A_log: Any, dt_bias: Tensor | None) -> Tensor:
    """Mamba 2's decay, from its raw input and its parameters for each head."""
    if g is None or A_log is None:
        raise ValueError(f"{'g' if g is None else 'A_log'} is None; use_gate_in_kernel=True needs it")
    check_readable("g", g)
    check_shape("g", g, batch=None, seqlen=None, heads=None)
    for name, parameter in ("A_log", A_log), ("dt_bias", dt_bias):
        if parameter is not None:
            check_readable(name, parameter)
            check_device(name, parameter, g.device)
            check_shape(name, parameter, heads=g.shape[2])
    return -_widen(A_log).exp() * F.softplus(_widen(g) if dt_bias is None else _widen(g) + dt_bias)


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
