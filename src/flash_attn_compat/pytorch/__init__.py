"""PyTorch's attention functions, with its signatures and its meaning, on our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_tensor
from ._heads_first import attend, laid_out_like

__all__ = ["flex_attention", "scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention of query (..., heads, seqlen_q, head_dim) over key and value (..., heads_k, seqlen_k, head_dim).

    `attn_mask` is boolean and true where a query sees a key, or is added to the scores, or is a `CausalBias`.
    `is_causal` lines the first query up with the first key, where flash-attn's `causal` lines up the last ones.
    """
    check_tensor("query", query)
    check_tensor("key", key)
    check_tensor("value", value)
    is_nested = query.is_nested or key.is_nested or value.is_nested
    if dropout_p == 1 or is_nested or not (query.numel() and key.numel() and value.numel()):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    options = {}
    if corner := getattr(attn_mask, "variant", None):
        bias: Any = attn_mask
        if is_causal:
            raise ValueError("attn_mask is a CausalBias; it cannot go with is_causal=True")
        is_causal = corner.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv
        if not is_causal and (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
            raise ValueError(
                f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
                f"there are {query.shape[-2]} and {key.shape[-2]}"
            )
        attn_mask, options = None, {"causal": not is_causal}
    out = attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, **options)
    return laid_out_like(out, query) if out.dim() == 4 else out.contiguous()


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Attention of query (batch, heads, seqlen_q, head_dim) under a `BlockMask`, with gradients and no compilation.

    A query sees the full blocks that `block_mask` lists, and what its `mask_mod` allows of the partial ones.
    A call with a `score_mod`, or that asks for the largest scores, goes to PyTorch's own function.
    """
    from . import _flex  # PyTorch's module imports the compiler, which takes seconds

    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
    later = {} if return_aux is None else {"return_aux": return_aux}  # older releases lack it
    function: Any = _flex.attend if _flex.serves(*arguments, **later) else _flex.flex.flex_attention
    return function(*arguments, **later)
