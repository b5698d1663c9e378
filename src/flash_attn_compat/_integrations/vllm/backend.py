"""The three classes of a vLLM attention backend. They keep what vLLM's CPU backend declares, and its name."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionMetadataBuilder, AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from ..._core.attention.parts import UNQUANTIZED, Scores, Storage
from .step import Layer, Step, pages_of


class Backend(CPUAttentionBackend):
    forward_includes_kv_cache_update = True  # so that one launch appends and attends

    @staticmethod
    def get_impl_cls() -> type["Impl"]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type["Builder"]:
        return Builder


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:  # it is abstract
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        return Step(batch.query_start_loc, batch.seq_lens, batch.block_table_tensor, batch.slot_mapping, batch.causal)


class Impl(CPUAttentionBackendImpl):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._cache: Tensor | None = None
        # This is in the key of vLLM's compiled graphs. Ours lack the cache's update, so its kernel must never load one.
        get_current_vllm_config().additional_config["flash_attn_compat"] = True

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        super().process_weights_after_loading(act_dtype)
        self._cache = None  # the scales may be new

    def forward(
        self, layer: Any, query: Tensor, key: Tensor | None, value: Tensor | None, kv_cache: Tensor,
        attn_metadata: Step | None, output: Tensor, output_scale: Any = None, output_block_scale: Any = None,
    ) -> Tensor:  # fmt: skip
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale and output_block_scale are not supported on a CPU")
        if attn_metadata is not None:  # it is None while vLLM warms up
            if layer.kv_sharing_target_layer_name is not None:  # a draft model sets the layer's, and not ours
                key = value = None
            attn_metadata.attend(self._bound(layer, kv_cache), query, key, value, output)
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Some draft models fill their caches through this."""
        self._bound(layer, kv_cache).write(key, value, slot_mapping)

    def _bound(self, layer: Any, cache: Tensor) -> Layer:
        if cache is not self._cache:
            pages, storage = None, UNQUANTIZED
            if self.attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY):
                pages = pages_of(cache.view(torch.float8_e4m3fn) if self.is_fp8_kv_cache else cache, self.head_size)
                if self.is_fp8_kv_cache:
                    storage = Storage(*torch.tensor([layer._k_scale_float, layer._v_scale_float], dtype=torch.float32))
            scores = Scores(
                self.alibi_slopes, s_aux=self.sinks, softmax_scale=self.scale, softcap=float(self.logits_soft_cap)
            )
            self._layer, self._cache = Layer(self.num_heads, pages, self.sliding_window, scores, storage), cache
        return self._layer
