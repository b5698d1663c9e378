"""The names in `flash_attn.flash_attn_interface` besides 2.8's functions. That module serves them on first use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import flash_attn_interface as interface
from .._core.checks import MAX_SEQLEN
from . import fa2_extension as flash_attn_gpu
from .autograd_function import AttentionFunction
from .flash1 import (
    flash_attn_unpadded_func,
    flash_attn_unpadded_kvpacked_func,
    flash_attn_unpadded_qkvpacked_func,
    flash_attn_unpadded_qkvpacked_split_func,
)

__all__ = [
    "USE_TRITON_ROCM",
    "FlashAttnFunc",
    "FlashAttnKVPackedFunc",
    "FlashAttnQKVPackedFunc",
    "FlashAttnVarlenFunc",
    "FlashAttnVarlenKVPackedFunc",
    "FlashAttnVarlenQKVPackedFunc",
    "_get_block_size",
    "_get_block_size_n",
    "flash_attn_cuda",
    "flash_attn_gpu",
    "flash_attn_unpadded_func",
    "flash_attn_unpadded_kvpacked_func",
    "flash_attn_unpadded_qkvpacked_func",
    "flash_attn_unpadded_qkvpacked_split_func",
    "maybe_contiguous",
    "round_multiple",
]

USE_TRITON_ROCM = False
flash_attn_cuda = flash_attn_gpu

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


def _get_block_size_n(device: torch.device | str, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share a maximum in S_dmask, which callers need to normalise it. In ours, a whole row does."""
    return MAX_SEQLEN


def _get_block_size(device: torch.device | str, head_dim: int, is_dropout: bool, is_causal: bool) -> tuple[int, int]:
    """The same for queries and keys, before 2.5."""
    return MAX_SEQLEN, MAX_SEQLEN


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def round_multiple(x: int, m: int) -> int:
    return x + -x % m
