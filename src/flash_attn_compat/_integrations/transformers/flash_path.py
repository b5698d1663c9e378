"""transformers' own flash path, which older models call and other libraries patch. Our attention takes its place."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...flash_attn_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .attention import attention
from .names import SERVED

_NAME = "_flash_attention_forward"
_ours: list[Callable[..., Any]] = []


@cache
def serve() -> None:
    utils: Any = import_module("transformers.modeling_flash_attention_utils")
    stock = getattr(utils, _NAME)
    if stock.__globals__ is vars(utils):  # or else someone has taken its place already
        _ours.append(_forward_for(stock))
        for name, module in list(sys.modules.items()):
            if name.startswith("transformers.") and vars(module).get(_NAME) is stock:
                setattr(module, _NAME, _ours[0])
    if hasattr(utils, "lazy_import_flash_attention"):
        utils._lazy_imports = _imports_for(utils._lazy_imports, utils)


@torch.compiler.assume_constant_result
def is_patched() -> bool:
    """As for sequence parallelism."""
    from transformers.integrations import flash_attention

    return not _ours or flash_attention._flash_attention_forward is not _ours[0]


def attention_unless_patched(*args: Any, **kwargs: Any) -> Any:
    if not is_patched():
        return attention(*args, **kwargs)
    return import_module("transformers.integrations.flash_attention").flash_attention_forward(*args, **kwargs)


def _forward_for(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)
    positional = list(signature.parameters)[3:]

    @wraps(stock)
    def forward(query_states: Tensor, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (kwargs.get("attn_implementation") or kwargs.get("implementation") or "flash_attention_2") not in SERVED:
            return stock(query_states, key_states, value_states, *args, **kwargs)
        kwargs.update(zip(positional, args, strict=False), output_attentions=None)
        dtype = kwargs.get("target_dtype") if query_states.dtype == torch.float32 else None
        q, k, v = (x.transpose(1, 2).to(dtype or x.dtype) for x in (query_states, key_states, value_states))
        return attention(None, q, k, v, scaling=kwargs.pop("softmax_scale", None), **kwargs)[0]

    vars(forward)["__signature__"] = signature  # ring-flash-attn compares the parameters
    return forward


def _imports_for(stock: Callable[..., Any], utils: Any) -> Callable[..., Any]:
    """Libraries load the functions to see whether they may unpad. Left alone, an NPU would get its vendor's."""

    def load(implementation: Any, *args: Any, **kwargs: Any) -> Any:
        if implementation not in SERVED - {"flash_attention_3", "flash_attention_4"}:
            return stock(implementation, *args, **kwargs)
        cached = [flash_attn_with_kvcache] * hasattr(utils, "_flash_with_kvcache_fn")
        return flash_attn_func, flash_attn_varlen_func, *cached, utils._pad_input, utils._unpad_input

    return load
