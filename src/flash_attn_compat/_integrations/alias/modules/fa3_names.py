"""The private names in FlashAttention-3's `flash_attn_interface`."""

from typing import Any

from .... import fa3
from ...._core.mirror.autograd_function import AttentionFunction
from ....flash_attn_interface import maybe_contiguous, round_multiple
from . import fa3_extension as flash_attn_3_cuda

__all__ = [
    "FlashAttnFunc",
    "FlashAttnQKVPackedFunc",
    "FlashAttnVarlenFunc",
    "flash_attn_3_cuda",
    "flash_attn_3_gpu",
    "maybe_contiguous",
    "round_multiple",
]

flash_attn_3_gpu = flash_attn_3_cuda  # its name in later releases


class FlashAttnQKVPackedFunc(AttentionFunction):
    apply = staticmethod(fa3.flash_attn_qkvpacked_func)


class FlashAttnFunc(AttentionFunction):
    apply = staticmethod(fa3.flash_attn_func)


class FlashAttnVarlenFunc(AttentionFunction):
    @staticmethod
    def apply(*args: Any) -> Any:
        """It takes the two seqused before the two max_seqlen."""
        return fa3.flash_attn_varlen_func(*args[:5], *args[7:9], *args[5:7], *args[9:])
