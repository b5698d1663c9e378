"""Which of vLLM's layers get our backend. That is decided as a model is built, and vLLM's log says so."""

import inspect
import logging
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any

from ..._backends.cpu import extension

_STOCK = "vllm.v1.attention.backends.cpu_attn"
_CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")
# What we replace, with its parameters in vLLM 0.32. One that a release adds would be an option that we drop.
_REPLACED = {
    "CPUAttentionBackendImpl": "num_heads head_size scale num_kv_heads alibi_slopes sliding_window kv_cache_dtype "
    "logits_soft_cap attn_type kv_sharing_target_layer_name sinks",
    "CPUAttentionBackendImpl.forward": "self layer query key value kv_cache attn_metadata output output_scale "
    "output_block_scale",
    "CPUAttentionBackendImpl.do_kv_cache_update": "self layer key value kv_cache slot_mapping",
    "CPUAttentionMetadataBuilder.build": "self common_prefix_len common_attn_metadata fast_build",
    "CPUAttentionMetadata": "num_actual_tokens max_query_len query_start_loc max_seq_len seq_lens block_table "
    "slot_mapping scheduler_metadata causal dynamic_causal use_sdpa_prefill num_decode_tokens sdpa_attn_masks "
    "sdpa_start_loc encoder_cache",
    "CPUAttentionBackend.supported_kv_cache_layouts": "",
}


@cache
def offer_backend() -> None:
    """vLLM's registry would give us every layer. Answering for its platform leaves it those that we cannot serve."""
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        _decline(f"we serve vLLM on a CPU, and its platform here is {current_platform.device_type or 'unknown'}")
        return
    stock_choice = current_platform.get_attn_backend_cls

    def choose(*arguments: Any, **options: Any) -> str:
        path = stock_choice(*arguments, **options)
        if reason := _misfit() or _unserved(path, options.get("attn_selector_config")):
            _decline(reason)
            return path
        _say(logging.INFO, f"serving attention on our {extension.instruction_set()} kernels")
        return f"{__package__}.backend.Backend"

    current_platform.get_attn_backend_cls = choose


def _misfit() -> str | None:
    try:
        stock = import_module(_STOCK)
        for name, known in _REPLACED.items():
            if changed := set(inspect.signature(attrgetter(name)(stock)).parameters) ^ set(known.split()):
                raise TypeError(f"{name} differs in {', '.join(sorted(changed))}")
        import_module(".backend", __package__)
    except (ImportError, AttributeError, TypeError) as error:
        return f"vLLM {import_module('vllm').__version__} does not fit this plugin, which was made for 0.32 ({error})"
    return None


def _unserved(path: str, layer: Any) -> str | None:
    if path != f"{_STOCK}.CPUAttentionBackend":
        return f"we do not replace {path.rpartition('.')[2]}"
    if (layer.kv_cache_dtype or "auto") not in _CACHE_DTYPES:
        return f"we cannot read a cache of {layer.kv_cache_dtype}"
    if layer.use_kv_connector:
        return "a KV connector exchanges pages in vLLM's own format"
    return extension.load_error and f"our CPU backend cannot run, because {extension.load_error}"


def _decline(reason: str) -> None:
    _say(logging.WARNING, f"attention stays with vLLM's own kernel: {reason}")


@cache
def _say(level: int, message: str) -> None:
    logging.getLogger("vllm.flash_attn_compat").log(level, "flash_attn_compat: %s.", message)
