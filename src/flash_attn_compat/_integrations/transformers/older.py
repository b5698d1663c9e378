"""Flash attention in transformers 4.36 to 4.53, where a class method checks the dtype and the device."""

import sys
from functools import cache, partial, partialmethod, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from ...bert_padding import unpad_input, unpad_input_legacy
from . import flash_path
from .names import SERVED
from .versions import private, release


def serve_flash_attention(modeling_utils: ModuleType, generation: int) -> None:
    model, name = modeling_utils.PreTrainedModel, f"_check_and_enable_flash_attn_{generation}"
    check = private(model, name).__func__

    @wraps(check)
    def check_the_model_alone(
        cls: type, config: Any, torch_dtype: Any = None, device_map: Any = None, check_device_map: bool = True,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if release() < (4, 51):
            _serve_older_calls()
            _refuse_padded_windows(sys.modules.get(cls.__module__))
        return check(cls, config, torch.bfloat16, None, False, *args, **kwargs)

    setattr(model, name, classmethod(check_the_model_alone))
    SERVED.add(f"flash_attention_{generation}")
    if release() >= (4, 43):
        flash_path.serve()
    if release() == (4, 53):  # it makes no mask for flash_attention_3, and drops the spans of images
        from .masks import flash_mask

        masks = import_module("transformers.masking_utils").AttentionMaskInterface
        masks.register(f"flash_attention_{generation}", flash_mask)


def _serve_older_calls() -> None:
    """These releases were written for flash-attn before 2.7. Other code in the process may expect today's."""
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.") and vars(module).get("unpad_input") is unpad_input:
            vars(module)["unpad_input"] = unpad_input_legacy
            if release() < (4, 43) and hasattr(module, "_flash_supports_window_size"):
                for function in "flash_attn_func", "flash_attn_varlen_func":
                    setattr(module, function, partial(_with_eager_window, getattr(module, function)))


def _with_eager_window(function: Any, *args: Any, window_size: tuple[int, int] = (0, 0), **kwargs: Any) -> Any:
    """The models ask for a window that is one key wider than their eager attention's."""
    return function(*args, window_size=(window_size[0] - 1, window_size[1] - 1), **kwargs)


@cache
def _refuse_padded_windows(module: ModuleType | None) -> None:
    """Once a cache outgrows the window, some layers cut the padding mask short and leave the keys whole."""
    for layer in vars(module).values() if module else ():
        forward = vars(layer).get("forward") if isinstance(layer, type) else None
        if forward and "slicing_tokens" in getattr(getattr(forward, "__code__", None), "co_varnames", ()):
            layer.forward = partialmethod(_checked, forward)


def _checked(self: Any, forward: Any, hidden_states: Any, attention_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    window = getattr(self.config, "sliding_window", None)
    if window and attention_mask is not None and attention_mask.shape[1] > max(window, hidden_states.shape[1]):
        raise NotImplementedError(
            f"this release of transformers cannot generate a padded batch past sliding_window={window} on flash "
            'attention; use attn_implementation="sdpa", or transformers 4.51 or later'
        )
    return forward(self, hidden_states, attention_mask, *args, **kwargs)
