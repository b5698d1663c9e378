"""Our gated delta rule in those of transformers' Qwen3-Next models whose attn_implementation is ours."""

import threading
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor

from ...linear import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from ..after_import import after_import
from .private import OUR_NAME

_FALLBACKS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": chunk_gated_delta_rule,
    "torch_recurrent_gated_delta_rule": fused_recurrent_gated_delta_rule,
}


class _RunningLayer(threading.local):
    asked_for_us = False


_running = _RunningLayer()


@cache
def register() -> None:
    after_import("transformers.models.qwen3_next.modeling_qwen3_next", _patch)


def _patch(module: Any) -> None:
    """transformers has no switch for these layers: they call functions of the module, and do not keep the config."""
    if missing := {"Qwen3NextModel", "Qwen3NextGatedDeltaNet", *_FALLBACKS} - vars(module).keys():
        warnings.warn(f"Qwen3-Next keeps its own delta rule: it has no {min(missing)}", RuntimeWarning, stacklevel=1)
        return
    for name, ours in _FALLBACKS.items():
        # Older releases also hold flash-linear-attention's function under our function's name, if it is installed.
        for key in name, ours.__name__:
            if stock := getattr(module, key, None):
                setattr(module, key, _switch(_adapter(ours), stock))
    model, layer = module.Qwen3NextModel, module.Qwen3NextGatedDeltaNet
    run_model, run_layer = model.forward, layer.forward

    @wraps(run_model)
    def mark_layers(self: Any, *args: Any, **kwargs: Any) -> Any:
        for block in self.layers:
            if hasattr(block, "linear_attn"):
                block.linear_attn._asked_for_us = self.config._attn_implementation == OUR_NAME
        return run_model(self, *args, **kwargs)

    @wraps(run_layer)
    def announce_layer(self: Any, *args: Any, **kwargs: Any) -> Any:  # checkpointing reruns a layer without its model
        _running.asked_for_us = getattr(self, "_asked_for_us", False)
        try:
            return run_layer(self, *args, **kwargs)
        finally:
            _running.asked_for_us = False

    model.forward, layer.forward = mark_layers, announce_layer


def _switch(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def delta_rule(*args: Any, **kwargs: Any) -> Any:
        return (ours if _running.asked_for_us else stock)(*args, **kwargs)

    return delta_rule


def _adapter(ours: Callable[..., Any]) -> Callable[..., Any]:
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

    return delta_rule
