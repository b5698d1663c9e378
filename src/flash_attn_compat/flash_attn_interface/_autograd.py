"""The `FlashAttn*Func` classes, whose `apply` takes the arguments of any 2.x release."""

from collections.abc import Callable
from typing import Any

import torch

from .._core.mirror.autograd_function import AttentionFunction
from . import _functions as interface

# What followed the tensors and lengths in `apply`, from 2.0 to 2.8. The count tells the releases apart.
_FIRST = ("dropout_p", "softmax_scale", "causal")
_LAST = ("alibi_slopes", "deterministic", "return_attn_probs")
_2_4, _2_6 = (*_FIRST, "window_size", *_LAST), (*_FIRST, "window_size", "softcap", *_LAST)
_EARLY = [(*_FIRST, "return_attn_probs"), (*_FIRST, "window_size", "return_attn_probs"), _2_4]
_OPTIONS = [*_EARLY, _2_6, (*_2_6, "is_grad_enabled")]
_PAGED_OPTIONS = [*_EARLY, (*_2_4, "block_table"), (*_2_6, "block_table"), (*_2_6, "block_table", "is_grad_enabled")]


def _applying(function: Callable[..., Any], leading: int, layouts: list[tuple[str, ...]] = _OPTIONS) -> Any:
    def apply(*args: Any) -> Any:
        names = next((names for names in layouts if leading + len(names) == len(args)), None)
        if names is None:
            raise TypeError(f"apply got {len(args)} arguments; it takes {leading} and then {', '.join(layouts[-1])}")
        options = dict(zip(names, args[leading:], strict=True))
        with torch.set_grad_enabled(options.pop("is_grad_enabled", True) and torch.is_grad_enabled()):
            return function(*args[:leading], **options)

    return staticmethod(apply)


class FlashAttnQKVPackedFunc(AttentionFunction):
    apply = _applying(interface.flash_attn_qkvpacked_func, 1)


class FlashAttnKVPackedFunc(AttentionFunction):
    apply = _applying(interface.flash_attn_kvpacked_func, 2)


class FlashAttnFunc(AttentionFunction):
    apply = _applying(interface.flash_attn_func, 3)


class FlashAttnVarlenQKVPackedFunc(AttentionFunction):
    apply = _applying(interface.flash_attn_varlen_qkvpacked_func, 3)


class FlashAttnVarlenKVPackedFunc(AttentionFunction):
    apply = _applying(interface.flash_attn_varlen_kvpacked_func, 6)


class FlashAttnVarlenFunc(AttentionFunction):
    apply = _applying(interface.flash_attn_varlen_func, 7, _PAGED_OPTIONS)
