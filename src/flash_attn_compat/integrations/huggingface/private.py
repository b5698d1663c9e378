"""Everything that touches transformers' private names."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from packaging.version import Version

from .attention import attention
from .batching import with_host_memory, with_paged_cache
from .masks import key_mask, noted_key_mask

OUR_NAME, FLASH_NAME = "flash_attn_compat", "flash_attention_2"
_served: set[str] = set()


class UnknownVersion(RuntimeError):
    pass


def serve_our_name() -> None:
    _check_version()
    _serve(import_module("transformers.modeling_utils"), OUR_NAME, attention, noted_key_mask)


def serve_flash_attention_2(modeling_utils: ModuleType) -> None:
    """transformers keeps its own attention function, which others patch for sequence parallelism."""
    if _check_version() == 4:
        from ... import flash_attn_varlen_func

        vars(import_module("transformers.integrations.flash_paged"))["FLASH_ATTN_VARLEN_FUNC"] = flash_attn_varlen_func
    _serve(modeling_utils, FLASH_NAME, modeling_utils.ALL_ATTENTION_FUNCTIONS[FLASH_NAME], key_mask)


def report_available(import_utils: ModuleType) -> None:
    """Drop the demand for a GPU. Many modules may hold the function by now, so it is its body that changes."""
    _check_version()
    inspect.unwrap(_get(import_utils, "is_flash_attn_2_available")).__code__ = (lambda *args, **kwargs: True).__code__
    for name, function in vars(import_utils).items():
        if ("flash_attn" in name or name == "_package_distribution_mapping") and hasattr(function, "cache_clear"):
            function.cache_clear()


def _serve(modeling_utils: ModuleType, name: str, function: Callable[..., Any], mask: Callable[..., Any]) -> None:
    model = modeling_utils.PreTrainedModel
    choose = _get(model, "_check_and_adjust_attn_implementation")
    _get(model, "_can_set_attn_implementation")
    if name in _served:
        return
    if _check_version() == 4:
        function = partial(with_paged_cache, function)
        cache: Any = import_module("transformers.generation.continuous_batching.cache")
        cache.get_device_and_memory_breakdown = partial(
            with_host_memory, _get(cache, "get_device_and_memory_breakdown")
        )
    modeling_utils.AttentionInterface.register(name, function)
    import_module("transformers.masking_utils").AttentionMaskInterface.register(name, mask)

    @wraps(choose)
    def choose_ours(self: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        """Left alone, transformers would ask for a GPU, or take the name for a kernel to download."""
        if attn_implementation not in _served:
            return choose(self, attn_implementation, *args, **kwargs)
        _check_model(self, attn_implementation)
        if attn_implementation == FLASH_NAME:
            force = {"force_import": True} if _check_version() == 4 else {}
            _get(modeling_utils, "lazy_import_flash_attention")(FLASH_NAME, **force)
        return attn_implementation

    if not _served:
        model._check_and_adjust_attn_implementation = choose_ours
    _served.add(name)


def _check_model(model: Any, name: str | None) -> None:
    # Models with sinks list the kernels that have them, FlashAttention-4 among them. Other lists are for other needs.
    kernels = getattr(model, "_compatible_flash_implementations", None) or [FLASH_NAME]
    supported = _get(model, "_supports_flash_attn") or getattr(model, "_supports_flash_attn_2", False)
    if not supported or not any(kernel.startswith("flash_attention_") for kernel in kernels):
        raise ValueError(
            f'{type(model).__name__} does not support flash attention, so attn_implementation cannot be "{name}"; '
            'use "sdpa" or "eager"'
        )
    if (
        name == OUR_NAME
        and type(model).__module__.startswith("transformers.")
        and not model._can_set_attn_implementation()
    ):
        raise ValueError(
            f"{type(model).__name__} takes no registered attention function in this version of transformers; "
            f'call flash_attn_compat.install() and use attn_implementation="{FLASH_NAME}"'
        )


def _check_version() -> int:
    # The package may still be importing, but sets its version first.
    version = Version((sys.modules.get("transformers") or import_module("transformers")).__version__)
    if not (4, 57) <= version.release < (6,):
        raise UnknownVersion(f"flash_attn_compat knows transformers 4.57 and 5.x, not {version}; install one of those.")
    return version.major


def _get(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise UnknownVersion(
            f"flash_attn_compat does not know transformers {sys.modules['transformers'].__version__}, which has no "
            f"{name}; install transformers 5.27 or a newer flash_attn_compat."
        )
    return getattr(owner, name)
