"""A model's code does less for a name with "flash" in it, or refuses. Our attention needs none of that."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..after_import import after_import
from . import quirks
from .attention import BESIDE_MAMBA, MASKED_WINDOWS, UNTRIED_FLAGS
from .hybrid import serve_linear_layers
from .masks import make_mask, topk_mask
from .names import SERVED, is_served

# These refuse flash attention before the model asks us.
_EARLY = ["gemma4.modeling_gemma4", "gemma4_unified.modeling_gemma4_unified", "hrm_text.modeling_hrm_text"]
_EARLY += ["hrm_text.configuration_hrm_text"]
_MODELS: dict[type, set[Any]] = defaultdict(set)  # the classes that we have served, by the class of their config


def watch() -> None:
    for name in _EARLY:
        after_import(f"transformers.models.{name}", hide_flash)


def adapt(model: Any) -> None:
    _MODELS[type(model.config)].add(type(model))
    _attention_classes.cache_clear()
    for name in {kind.__module__ for kind in (*type(model).__mro__, *map(type, model.modules()))}:
        if name.startswith("transformers.models."):
            _adapt(sys.modules[name])
            quirks.add_attention_classes(sys.modules[name])


def hide_flash(module: ModuleType, when: Callable[[Any], bool] | None = None) -> None:
    """Have this module's `is_flash_attention_requested` say no for our attention."""
    if not (stock := vars(module).get("is_flash_attention_requested")):
        return

    def is_requested(config: Any = None, requested_attention_implementation: Any = None, **kwargs: Any) -> bool:
        hidden = (when or is_served)(config) if config is not None else requested_attention_implementation in SERVED
        return not hidden and stock(config, requested_attention_implementation, **kwargs)

    vars(module)["is_flash_attention_requested"] = is_requested


@torch.compiler.assume_constant_result
def expects_boolean_masks(config: type) -> bool:
    """A model that looks into its mask was written for the attention that it gets by default."""
    return all(model._supports_sdpa for model in _MODELS[config])


def has_foreign_attention(config: type) -> bool:
    """Whether a layer was written or patched outside transformers, and does not ask it for the attention function."""
    for module, name in _attention_classes(config):
        forward = inspect.unwrap(getattr(module, name).forward)
        uses = forward.__code__.co_names if hasattr(forward, "__code__") else ()
        native = getattr(forward, "__module__", "").startswith(("transformers.", "torch."))
        if not native and "ALL_ATTENTION_FUNCTIONS" not in uses:
            return True
    return False


@cache
def _attention_classes(config: type) -> list[tuple[ModuleType, str]]:
    modules = {sys.modules.get(model.__module__) for model in _MODELS[config]}
    return [(module, name) for module in modules if module for name in _layers(module) if "Attention" in name]


def _layers(module: ModuleType) -> dict[str, Any]:
    return {name: x for name, x in vars(module).items() if isinstance(x, type) and issubclass(x, torch.nn.Module)}


@cache
def _adapt(module: ModuleType) -> None:
    names = vars(module)
    classes = [kind for kind in _layers(module).values() if kind.__module__ == module.__name__]
    # Where flash attention means a call with offsets, as in vision towers, it is the better branch.
    if not {"get_max_seqlen", "generate_block_attention_mask", "_flash_attention_forward"} & names.keys():
        hide_flash(module)
    if stock := names.get("build_attention_mask_from_topk"):
        names["build_attention_mask_from_topk"] = lambda config, *args, **kwargs: (
            topk_mask if is_served(config) else stock
        )(config, *args, **kwargs)
    for kind in classes if {"ALL_ATTENTION_FUNCTIONS", "GPTNeoFlashAttention2"} & names.keys() else ():
        update = vars(kind).get("_update_causal_mask")
        if update and list(inspect.signature(update).parameters)[3:5] == ["cache_position", "past_key_values"]:
            kind._update_causal_mask = _by_our_mask(update)
    sdpa, flash = (any(getattr(kind, f"_supports_{name}", 0) for kind in classes) for name in ("sdpa", "flash_attn"))
    if not sdpa and not flash:
        UNTRIED_FLAGS.update(classes)
    if not flash or "MoonshineStreamingEncoder" in names:
        MASKED_WINDOWS.update(classes)
    if any("mamba" in name.lower() for name in names):
        BESIDE_MAMBA.update(classes)
    serve_linear_layers(module, classes)
    quirks.correct(module)


def _by_our_mask(update: Callable[..., Any]) -> Callable[..., Any]:
    """In transformers 4, many decoders make their own causal mask: a dense one, or for flash attention none."""

    @wraps(update)
    def run(
        self: Any,
        attention_mask: Any,
        input_tensor: Tensor,
        cache_position: Tensor,
        past_key_values: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not is_served(self.config) or (attention_mask is not None and attention_mask.dim() != 2):
            return update(self, attention_mask, input_tensor, cache_position, past_key_values, *args, **kwargs)
        if getattr(past_key_values, "is_compileable", False):
            keys = past_key_values.get_max_cache_shape()
        else:
            keys = input_tensor.shape[1] + (0 if past_key_values is None else past_key_values.get_seq_length())
        return make_mask(
            False, batch_size=len(input_tensor), kv_length=keys, cache_position=cache_position,
            attention_mask=None if attention_mask is None else attention_mask.bool(), dtype=input_tensor.dtype,
        )  # fmt: skip

    return run
