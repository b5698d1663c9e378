"""FlashAttention-4's functions."""

from .interface import BlockScales, TensorwiseScales, flash_attn_func, flash_attn_varlen_func

__all__ = ["BlockScales", "TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func"]
