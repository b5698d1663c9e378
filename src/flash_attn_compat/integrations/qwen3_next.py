"""Our gated delta rule in transformers' Qwen3-Next."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import Tensor

from ..linear import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

_MODULE = "transformers.models.qwen3_next.modeling_qwen3_next"
_FALLBACKS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": chunk_gated_delta_rule,
    "torch_recurrent_gated_delta_rule": fused_recurrent_gated_delta_rule,
}


def register() -> None:
    """For every Qwen3-Next, whatever its attn_implementation: transformers has no such switch for these layers."""
    module = import_module(_MODULE)
    for name, ours in _FALLBACKS.items():
        stock = getattr(module, name)
        if getattr(stock, "__module__", None) == __name__:
            continue
        adapter = _adapter(ours, stock)
        setattr(module, name, adapter)
        # Older releases hold flash-linear-attention's function here, or None, and bind it when a layer is built.
        if hasattr(module, ours.__name__):
            setattr(module, ours.__name__, adapter)


def _adapter(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def delta_rule(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **model_arguments: Any,  # the layer passes on all that the model was called with
    ) -> Any:
        if seq_idx is not None and cu_seqlens is None:
            raise ValueError("seq_idx marks packed sequences; the delta rule needs cu_seq_lens_q to keep them apart")
        return ours(
            query, key, value, g=g, beta=beta, initial_state=initial_state, output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens,
        )  # fmt: skip

    delta_rule.__wrapped__ = stock  # type: ignore[attr-defined]
    return delta_rule
