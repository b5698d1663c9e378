"""Adding attention implementations to transformers 4.54 and later, through its private names."""

import inspect
import re
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

import torch

from ..after_import import after_import
from ..hub_kernels import STOOD_IN
from . import flash_path, models
from .attention import attention
from .batching import serve_paged_cache, with_paged_cache
from .masks import flash_mask, make_mask, watch_unions
from .names import OUR_NAME, SERVED
from .versions import private, release

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def serve(name: str) -> None:
    modeling_utils = import_module("transformers.modeling_utils")
    for method in "_check_and_adjust_attn_implementation", "_can_set_attn_implementation":
        private(modeling_utils.PreTrainedModel, method)
    if name not in SERVED:
        _prepare(modeling_utils)
        _register(name)


def _register(name: str) -> None:
    function = attention if name == OUR_NAME else flash_path.attention_unless_patched
    _FUNCTIONS[name] = partial(with_paged_cache, function)
    import_module("transformers.modeling_utils").AttentionInterface.register(name, _FUNCTIONS[name])
    import_module("transformers.masking_utils").AttentionMaskInterface.register(name, _mask)
    SERVED.add(name)


@cache
def _prepare(modeling_utils: Any) -> None:
    model = modeling_utils.PreTrainedModel
    # The parts of a composite model come by the second way.
    for method in "_check_and_adjust_attn_implementation", "get_correct_attn_implementation":
        if hasattr(model, method):
            setattr(model, method, _choosing_ours(getattr(model, method)))
    flash_path.serve()
    models.hide_flash(import_module("transformers.masking_utils"), _takes_our_masks)
    models.watch()
    watch_unions()
    serve_paged_cache()
    after_import("transformers.cli.serving.model_manager", _let_serve_take_our_name)


def _mask(**arguments: Any) -> Any:
    config = arguments.get("config")
    if config is None or _takes_our_masks(config):
        return make_mask(models.expects_boolean_masks(type(config)), **arguments)
    return flash_mask(**arguments)


def _takes_our_masks(config: Any) -> bool:
    name = config._attn_implementation
    return name == OUR_NAME or (name in SERVED and _only_transformers_reads_masks(name, type(config)))


@torch.compiler.assume_constant_result
def _only_transformers_reads_masks(name: str, config: type) -> bool:
    """Under flash attention's names, other code expects flash attention's masks."""
    function = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS[name]
    return function is _FUNCTIONS[name] and not flash_path.is_patched() and not models.has_foreign_attention(config)


def _choosing_ours(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Left alone, transformers would ask for a GPU, or take our name for a kernel to download."""

    @wraps(choose)
    def choose_ours(self: Any, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs.get("attn_implementation", kwargs.get("requested_attention"))
        if name not in SERVED:
            name = choose(self, *args, **kwargs)
            if re.split("[@:]", str(name))[0] in STOOD_IN:
                _register(name)
            if name not in SERVED:
                return name
        if refusal := _refusal(self, name):
            if not _is_a_part(self):
                raise ValueError(refusal)
            warnings.warn(f"{type(self).__name__} keeps its own eager attention", RuntimeWarning, stacklevel=1)
            return "eager"
        if release() == (4, 57) and not _supports_flash(self) and name != OUR_NAME:
            # Its branches for flash attention's own names have never run, and some are wrong.
            name = self.config._attn_implementation = OUR_NAME
        models.adapt(self)
        return name

    return choose_ours


def _refusal(model: Any, name: str) -> str | None:
    kind = type(model)
    if model._can_set_attn_implementation():
        return None
    if not _supports_flash(model):
        return (
            f'{kind.__name__} does not support flash attention, so attn_implementation cannot be "{name}"; use "eager"'
        )
    if name == OUR_NAME and kind.__module__.startswith("transformers."):
        return (
            f"{kind.__name__} takes no registered attention function in this version of transformers; "
            'call flash_attn_compat.install() and use attn_implementation="flash_attention_2"'
        )
    return None


def _supports_flash(model: Any) -> bool:
    return bool(private(model, "_supports_flash_attn") or getattr(model, "_supports_flash_attn_2", False))


def _is_a_part(model: Any) -> bool:
    """Whether a model with another config, which has taken our attention, is building this one or switching it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("__init__", "set_attn_implementation"):
            config = getattr(frame.f_locals.get("self"), "__dict__", {}).get("config")
            if config is not model.config and getattr(config, "_attn_implementation", None) in SERVED:
                return True
    return False


def _let_serve_take_our_name(module: Any) -> None:
    """`transformers serve` has a closed list of names."""
    owner: Any = getattr(module, "ModelLoader", None) or getattr(module, "ModelManager", None)
    if not (validate := getattr(owner, "_validate_args", None)):
        return

    @wraps(validate)
    def validate_the_rest(self: Any) -> None:
        name = self.attn_implementation
        self.attn_implementation = None if name in SERVED else name
        validate(self)
        self.attn_implementation = name

    owner._validate_args = validate_the_rest
