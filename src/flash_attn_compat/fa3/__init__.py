"""FlashAttention-3's functions, which upstream ships as the top-level module `flash_attn_interface`.

A row that sees no key has an LSE of -inf. `pack_gqa`, `sm_margin` and `scheduler_metadata` only schedule work on a
GPU, and are ignored.
"""

# ruff: noqa: F401
from typing import Any

from .._core.mirror.autograd_function import AttentionFunction
from ..flash_attn_interface import maybe_contiguous, round_multiple
from . import _extension
from ._functions import (
    _flash_attn_backward,
    _flash_attn_forward,
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

flash_attn_3_cuda = flash_attn_3_gpu = _extension  # later releases renamed it


class FlashAttnQKVPackedFunc(AttentionFunction):
    apply = staticmethod(flash_attn_qkvpacked_func)


class FlashAttnFunc(AttentionFunction):
    apply = staticmethod(flash_attn_func)


class FlashAttnVarlenFunc(AttentionFunction):
    @staticmethod
    def apply(*args: Any) -> Any:
        """It takes the two seqused before the two max_seqlen."""
        return flash_attn_varlen_func(*args[:5], *args[7:9], *args[5:7], *args[9:])
