"""Adding attention implementations to transformers 4.54 and later, through its private names."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from ...flash_attn_interface import flash_attn_varlen_func
from .attention import attention
from .batching import with_host_memory, with_paged_cache
from .masks import key_mask, noted_key_mask
from .versions import OLDEST_FOR_OUR_NAME, check_version, private, release

OUR_NAME = "flash_attn_compat"
_BROKEN_RELEASE = (
    "transformers 4.54 gives flash attention wrong offsets for a batch without padding, with the real flash-attn too; "
    "install another release"
)
_served: set[str] = set()


def serve_our_name() -> None:
    check_version(OLDEST_FOR_OUR_NAME, ' Call flash_attn_compat.install() and use "flash_attention_2" instead.')
    _serve(import_module("transformers.modeling_utils"), OUR_NAME, attention, noted_key_mask)


def serve_flash_attention(modeling_utils: ModuleType, generation: int) -> None:
    """transformers keeps its own attention function, which others patch for sequence parallelism."""
    name, model = f"flash_attention_{generation}", modeling_utils.PreTrainedModel
    if release() == (4, 57):
        vars(import_module("transformers.integrations.flash_paged"))["FLASH_ATTN_VARLEN_FUNC"] = flash_attn_varlen_func
    _serve(modeling_utils, name, modeling_utils.ALL_ATTENTION_FUNCTIONS[name], key_mask)
    # The parts of a composite model, and names such as "paged|flash_attention_2", come here by other ways.
    for method in f"_flash_attn_{generation}_can_dispatch", "_flash_attn_can_dispatch":
        if hasattr(model, method):
            setattr(model, method, _on_any_device(getattr(model, method)))


def _on_any_device(can_dispatch: Callable[..., bool]) -> Callable[..., bool]:
    @wraps(can_dispatch)
    def check(*args: Any, **kwargs: Any) -> bool:
        arguments = inspect.signature(can_dispatch).bind(*args, **kwargs).arguments
        return can_dispatch(**arguments | {"is_init_check": True})  # which leaves out the test of the device

    return check


def _serve(modeling_utils: ModuleType, name: str, function: Callable[..., Any], mask: Callable[..., Any]) -> None:
    model = modeling_utils.PreTrainedModel
    choose = private(model, "_check_and_adjust_attn_implementation")
    private(model, "_can_set_attn_implementation")
    if name in _served:
        return
    if release() == (4, 57):
        function = partial(with_paged_cache, function)
        cache: Any = import_module("transformers.generation.continuous_batching.cache")
        cache.get_device_and_memory_breakdown = partial(
            with_host_memory, private(cache, "get_device_and_memory_breakdown")
        )
    if release() >= (4, 57):
        modeling_utils.AttentionInterface.register(name, function)
        import_module("transformers.masking_utils").AttentionMaskInterface.register(name, mask)

    @wraps(choose)
    def choose_ours(self: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        """Left alone, transformers would ask for a GPU, or take the name for a kernel to download."""
        if attn_implementation not in _served:
            return choose(self, attn_implementation, *args, **kwargs)
        _check_model(self, attn_implementation)
        if release() == (4, 54):
            warnings.warn(_BROKEN_RELEASE, RuntimeWarning, stacklevel=1)
        if attn_implementation != OUR_NAME and (load := getattr(modeling_utils, "lazy_import_flash_attention", None)):
            # Where it can be forced, it would otherwise keep the functions of the generation that came first.
            force = {"force_import": True} if "force_import" in inspect.signature(load).parameters else {}
            load(attn_implementation, **force)
        return attn_implementation

    if not _served:
        model._check_and_adjust_attn_implementation = choose_ours
    _served.add(name)


def _check_model(model: Any, name: str | None) -> None:
    # Models with sinks list the kernels that have them, FlashAttention-4 among them. Other lists are for other needs.
    kernels = getattr(model, "_compatible_flash_implementations", None) or ["flash_attention_2"]
    supported = private(model, "_supports_flash_attn") or getattr(model, "_supports_flash_attn_2", False)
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
            'call flash_attn_compat.install() and use attn_implementation="flash_attention_2"'
        )
