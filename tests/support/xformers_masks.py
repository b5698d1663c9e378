"""One mask of each of xformers' classes. Each function takes the module that has them."""

import torch

QUERIES, KEYS = 9, 12


def _blocks(m):
    return m.BlockDiagonalMask.from_seqlens([2, 4, 3], [5, 4, 3])


MASKS = {
    "top left": lambda m: m.LowerTriangularMask(),
    "with a bias": lambda m: m.LowerTriangularMask().add_bias(torch.arange(12.0).sin().expand(1, 2, QUERIES, KEYS)),
    "bottom right": lambda m: m.LowerTriangularFromBottomRightMask(),
    "bottom right, local": lambda m: m.LowerTriangularFromBottomRightMask().make_local_attention(3),
    "two sides": lambda m: m.LocalAttentionFromBottomRightMask(2, 1),
    "blocks": _blocks,
    "blocks, top left": lambda m: _blocks(m).make_causal(),
    "blocks, more queries": lambda m: m.BlockDiagonalCausalMask.from_seqlens([6, 3], [4, 8]),
    "blocks, top left, local": lambda m: _blocks(m).make_local_attention(2),
    "blocks, bottom right": lambda m: _blocks(m).make_causal_from_bottomright(),
    "blocks, bottom right, local": lambda m: _blocks(m).make_local_attention_from_bottomright(2),
    "padded": lambda m: m.BlockDiagonalPaddedKeysMask.from_seqlens([5, 4], 6, [3, 6]),
    "padded, causal": lambda m: m.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([5, 4], 6, [5, 6]),
}
