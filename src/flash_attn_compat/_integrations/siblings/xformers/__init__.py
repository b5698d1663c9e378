"""The names that `xformers` has here."""

from typing import Any

from ...._core.mirror.left_out import left_out
from .attention import memory_efficient_attention, memory_efficient_attention_forward
from .helpers import SwiGLU, index_select_cat, scaled_index_add, swiglu, unbind
from .masks import CLASSES, AttentionBias

_KERNELS = "Cutlass", "CutlassFwdFlashBw", "FlashAttention", "Ck", "SplitKCk"
_LEFT_OUT = """
    memory_efficient_attention_forward_requires_grad memory_efficient_attention_backward
    memory_efficient_attention_partial merge_attentions BlockDiagonalLocalAttentionPaddedKeysMask
    BlockDiagonalCausalLocalAttentionPaddedKeysMask BlockDiagonalGappyKeysMask
    BlockDiagonalCausalWithOffsetGappyKeysMask PagedBlockDiagonalPaddedKeysMask
    PagedBlockDiagonalCausalWithOffsetPaddedKeysMask PagedBlockDiagonalGappyKeysMask
    PagedBlockDiagonalCausalWithOffsetGappyKeysMask ColumnParallelLinear RowParallelLinear RMSNorm rope_padded
    sequence_parallel_leading_matmul sequence_parallel_trailing_matmul fused_allgather_and_anything
    fused_allgather_and_linear fused_anything_and_reducescatter fused_linear_and_reducescatter Sparse24Tensor
    sparsify24 sparsify24_like SwiGLUEagerOp SwiGLUOp SwiGLUOpDispatch tiled_matmul get_stack_strides stack_or_none
    masked_matmul
"""


class _Kernel:
    """It can be passed as `op`."""

    NAME = "flash_attn_compat"

    @staticmethod
    def supports(inputs: Any) -> bool:
        return True


ATTENTION_FUNCTIONS = {
    "memory_efficient_attention": memory_efficient_attention,
    "memory_efficient_attention_forward": memory_efficient_attention_forward,
}
NAMES: dict[str, Any] = {
    **ATTENTION_FUNCTIONS,
    **CLASSES,
    **{helper.__name__: helper for helper in (SwiGLU, index_select_cat, scaled_index_add, swiglu, unbind)},
    **dict.fromkeys(("FwOp", "BwOp", "AttentionOp", "AttentionOpBase"), _Kernel),
    **{f"MemoryEfficientAttention{kernel}Op": (_Kernel, _Kernel) for kernel in _KERNELS},
    **{
        name: left_out(name, "only its attention and its usual masks are served", "xformers")
        for name in _LEFT_OUT.split()
    },
    "AttentionMask": AttentionBias,
    "_has_cpp_library": True,  # which programs read to learn whether the attention works
}
