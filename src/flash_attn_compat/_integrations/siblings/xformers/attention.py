"""xformers' attention. `op` chooses one of its kernels, so it has no effect."""

from typing import Any

import torch
from torch import Tensor

from ...._core.attention.arguments import make_request, packed_layout
from ...._core.attention.op import ATTENTION
from ...._core.attention.request import Request
from ...._core.checks import check_tensor
from ....pytorch._heads_first import request_of
from ..packed import top_left_ranges
from .masks import Band, band_of


def memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Any = None, p: float = 0.0, scale: float | None = None, *,
    op: Any = None, output_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """On (batch, seqlen, heads, head_dim), without the heads, or with (groups, heads) in their place."""
    for name, x in ("query", query), ("key", key), ("value", value):
        check_tensor(name, x)
        if x.dim() not in (3, 4, 5) or x.dim() != query.dim():
            raise ValueError(f"{name} has shape {tuple(x.shape)}; query, key and value must all have 3, 4 or 5 axes")
    if isinstance(attn_bias, Tensor) or attn_bias is None:
        band, bias = Band(), attn_bias
    elif (known := band_of(attn_bias)) is not None:
        band, bias = known, getattr(attn_bias, "_bias", None)
    elif hasattr(attn_bias, "materialize") and not hasattr(attn_bias, "block_tables"):
        shape = len(query), *query.shape[2:-1], query.shape[1], key.shape[1]
        band, bias, attn_bias = Band(), attn_bias.materialize(shape, query.dtype, query.device), None
    else:
        raise TypeError(f"attn_bias is a {type(attn_bias).__name__}; it must be a tensor or a mask without pages")

    q, k, v = query, key, value
    if query.dim() == 3:
        q, k, v = (x[:, :, None] for x in (q, k, v))
        bias = bias[:, None] if bias is not None and bias.dim() == 3 else bias
    elif query.dim() == 5:
        if k.stride(3) == v.stride(3) == 0:  # which is how xformers spells GQA
            k, v = k[:, :, :, :1], v[:, :, :, :1]
        q, k, v = (x.flatten(2, 3) for x in (q, k, v))
        if bias is not None and bias.dim() == 5:
            bias = bias.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)

    if hasattr(attn_bias, "q_seqinfo"):
        request = _packed(q, k, v, attn_bias, band, p, scale)
    else:
        window = {} if band.top_left else {"window_size": band[:2]}
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        request = request_of(q, k, v, bias, p, band.top_left, scale, **window)
    out = ATTENTION.run(request).out.contiguous().view(*query.shape[:-1], value.shape[-1])
    return out if output_dtype is None else out.to(output_dtype)


def _packed(q: Tensor, k: Tensor, v: Tensor, mask: Any, band: Band, p: float, scale: float | None) -> Request:
    queries, keys = mask.q_seqinfo, mask.k_seqinfo
    for name, x, total in ("query", q, queries.seqstart_py[-1]), ("key", k, keys.seqstart_py[-1]):
        if x.shape[:2] != (1, total):
            raise ValueError(f"{name} has shape {tuple(x.shape)}; for attn_bias it must be (1, {total}, ...)")
    cu_q, cu_k = queries.seqstart.to(q.device), keys.seqstart.to(q.device)
    used = keys.seqlen.to(q.device) if hasattr(keys, "seqlen") else None
    layout = packed_layout(cu_q, cu_k, max(queries.max_seqlen, 0), max(keys.max_seqlen, 0), seqused_k=used)
    options: dict[str, Any] = {"window_size": (band.left, band.right)}
    if band.top_left and queries.seqstart_py != keys.seqstart_py:
        options = {"key_ranges": top_left_ranges(cu_q, cu_k, q.shape[1], None if band.left < 0 else band.left + 1)}
    return make_request(q[0], k[0], v[0], p, scale, layout=layout, **options)


memory_efficient_attention_forward = torch.no_grad()(memory_efficient_attention)
