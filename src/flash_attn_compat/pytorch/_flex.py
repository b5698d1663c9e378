"""`flex_attention` without a `score_mod`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from .._core.attention.op import ATTENTION
from .._core.checks import FLOATS
from .._core.dispatch import torch_private
from ._block_masks import as_dense_mask, as_masks
from ._heads_first import laid_out_like, request_of


def serves(
    query: Any, key: Any, value: Any, score_mod: Any = None, block_mask: Any = None, scale: Any = None,
    enable_gqa: bool = False, return_lse: bool = False, kernel_options: Any = None, *, return_aux: Any = None,
) -> bool:  # fmt: skip
    """False also for input that PyTorch refuses, so that its errors are the ones raised."""
    for x in query, key, value:
        if not (isinstance(x, Tensor) and not x.is_nested and x.dim() == 4 and x.numel() and x.dtype == query.dtype):
            return False
    (batch, heads, queries, head_dim), (batch_k, heads_k, keys, head_dim_k) = query.shape, key.shape
    if block_mask is None:
        fits = batch_k == batch
    else:
        fits = _fits(block_mask, batch, heads, queries, keys) and block_mask.kv_indices.device == query.device
        fits = fits and (batch_k == batch or (batch_k == 1 and block_mask.kv_indices.shape[0] == batch))
    return (
        fits
        and (score_mod is None or score_mod is flex._identity)
        and query.dtype in FLOATS
        and query.device == key.device == value.device
        and head_dim == head_dim_k
        and key.shape[:3] == value.shape[:3]
        and (heads == heads_k or (enable_gqa and heads % heads_k == 0))
        and (kernel_options or {}).get("BACKEND", "AUTO") in ("AUTO", "TRITON", "TRITON_DECODE", "FLASH")
        and (return_aux is None or not (return_lse or return_aux.max_scores))
    )


def _fits(mask: Any, batch: int, heads: int, queries: int, keys: int) -> bool:
    if not isinstance(mask, flex.BlockMask) or mask.mask_mod is getattr(flex, "_sliced_mask_mod_error", None):
        return False
    *leading, rows, _ = mask.kv_indices.shape
    return (
        len(leading) == 2
        and (leading[0] == 1 or leading[0] == batch)
        and (leading[1] == 1 or leading[1] == heads)
        and mask.seq_lengths[0] == queries
        and mask.seq_lengths[1] == keys
        and rows * mask.BLOCK_SIZE[0] >= queries
    )


def attend(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any = None, block_mask: Any = None, scale: Any = None,
    enable_gqa: bool = False, return_lse: bool = False, kernel_options: Any = None, *, return_aux: Any = None,
) -> Any:  # fmt: skip
    """For a call that `serves` accepts. `kernel_options` only tune PyTorch's kernels."""
    batch, heads = query.shape[:2]
    masks: dict[str, Any] = {}
    if block_mask is not None:
        masks = (as_dense_mask if needs_one_graph() else _outside_the_graph)(block_mask, batch, heads)
    key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    needs_lse = return_lse or (return_aux is not None and return_aux.lse)
    out, lse, _ = ATTENTION.run(request_of(query, key, value, None, 0.0, False, scale, needs_lse=needs_lse, **masks))
    out = laid_out_like(out.transpose(1, 2), query)
    if return_aux is not None:
        return out, flex.AuxOutput(lse=lse if needs_lse else None, max_scores=None)
    return (out, lse) if return_lse else out


_outside_the_graph = torch.compiler.disable(as_masks)  # its shapes depend on the mask's values


def needs_one_graph() -> bool:
    """Whether the call is being exported, or compiled with `fullgraph=True`."""
    return not _may_break_graph() if torch.compiler.is_dynamo_compiling() else torch.compiler.is_compiling()


@torch.compiler.assume_constant_result
def _may_break_graph() -> bool:
    return torch_private.may_break_graph()
