"""The gated delta rule, with flash-linear-attention's signatures. They are spelled out: callers inspect them."""

from typing import Any

from torch import Tensor

from .._core.delta_rule.arguments import delta_rule, refuse

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    backend: str | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """The gated delta rule for q and k (batch, seqlen, heads_k, head_dim) and v (batch, seqlen, heads, head_dim_v).

    g and beta are (batch, seqlen, heads). Each head has a state S of (head_dim, head_dim_v), and each token does

        S = exp(g) * S
        S = S + outer(k, beta * (v - k @ S))
        out = scale * q @ S

    S starts at zero or at `initial_state` (sequences, heads, head_dim, head_dim_v), which is never modified.
    With `cu_seqlens`, the batch is 1 and holds the sequences end to end. `backend` pins a backend.

    Returns (out, final_state). The state is float32, and None without `output_final_state`.
    """
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    if kwargs.pop("head_first", False):
        raise ValueError("head_first is True; inputs must be (batch, seqlen, heads, head_dim)")
    kwargs.pop("chunk_size", None)  # a scheduling hint, as are chunk_indices, disable_recompute and max_num_seqs
    return delta_rule(
        q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens,
        l2norm=use_qk_l2norm_in_kernel, recurrent=False, beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval, state_v_first=state_v_first, backend=backend,
        cu_seqlens_cpu=cu_seqlens_cpu, use_graph=use_graph, **kwargs,
    )  # fmt: skip


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: str | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """`chunk_gated_delta_rule`, scheduled for a few tokens. Without g nothing decays, and beta defaults to 1."""
    refuse(gk=gk, gv=gv)
    return delta_rule(
        q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens,
        l2norm=use_qk_l2norm_in_kernel, recurrent=True, beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval, state_v_first=state_v_first, backend=backend,
        use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, **kwargs,
    )  # fmt: skip
