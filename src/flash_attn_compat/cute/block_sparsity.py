"""FlashAttention-4's lists of the key blocks that each block of queries sees."""

from typing import NamedTuple

from torch import Tensor

__all__ = ["BlockSparseTensorsTorch"]


class BlockSparseTensorsTorch(NamedTuple):
    """Counts are (batch, heads, q_blocks) and indices (batch, heads, q_blocks, n), with the valid ones first.

    With `cu_total_m_blocks`, each head's counts and indices are flat, and hold one sequence after another.
    """

    mask_block_cnt: Tensor
    mask_block_idx: Tensor
    full_block_cnt: Tensor | None = None
    full_block_idx: Tensor | None = None
    cu_total_m_blocks: Tensor | None = None
    cu_block_idx_offsets: Tensor | None = None
    block_size: tuple[int, int] | None = None
    dq_write_order: Tensor | None = None
    dq_write_order_full: Tensor | None = None
    spt: bool | None = None
