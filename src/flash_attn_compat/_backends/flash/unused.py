"""Keeping unused tokens away from FA3's kernels for Hopper.

They load whole tiles, and give a weight of zero to the tokens past a sequence's end, so a NaN there would reach the
result. Padding is therefore zeroed in a copy. A cache is too large for that, and goes in as pages with left padding,
which they load token by token.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core.attention.masking import visible_keys
from ..._core.attention.new_tokens import lengths_after
from ..._core.attention.quantization import indexable
from ..._core.attention.request import AnyCall, Request
from ..._core.attention.sequences import padding_of

_NARROWEST_TILE = 64  # smaller pages are always loaded token by token


def is_cache(call: AnyCall) -> bool:
    """Whether most of k may be unused."""
    layout = call.layout
    has_rows = layout.cu_seqlens_k is None and layout.seqused_k is not None and not call.options.needs_grad
    return has_rows or layout.block_table is not None


def for_forward(request: Request) -> Request:
    """The request must be normalised."""
    layout, mask = request.layout, request.mask
    if not is_cache(request):
        return request._replace(**_zeroed(layout.cu_seqlens_k, layout.seqused_k, v=request.v))
    assert layout.seqused_k is not None
    table, rows, pad = layout.block_table, layout.cache_batch_idx, layout.cache_leftpad
    if table is None:  # each row becomes a page
        rows = torch.arange(request.batch, dtype=torch.int32, device=request.q.device) if rows is None else rows
        table = rows.unsqueeze(1)
    elif mask.window_left >= 0 or mask.attention_chunk:
        pad = _first_slots(request)  # a server may have freed the pages before them
    if pad is None and request.k.shape[1] >= _NARROWEST_TILE:
        pad = torch.zeros_like(layout.seqused_k)
    return request._replace(block_table=table, cache_batch_idx=None, cache_leftpad=pad)


def for_backward(request: Request, q: Tensor, k: Tensor, v: Tensor, dout: Tensor, **_: Tensor) -> dict[str, Tensor]:
    layout = request.layout
    queries = _zeroed(layout.cu_seqlens_q, layout.seqused_q, q=q, dout=dout)
    return queries | _zeroed(layout.cu_seqlens_k, layout.seqused_k, k=k, v=v)


def _zeroed(cu_seqlens: Tensor | None, seqused: Tensor | None, **tensors: Tensor) -> dict[str, Tensor]:
    """Copies, if they may have padding."""
    if cu_seqlens is None and seqused is None:
        return {}
    padding = padding_of(next(iter(tensors.values())), cu_seqlens, seqused)[..., None, None]
    return {name: indexable(x).masked_fill(padding, 0).view(x.dtype) for name, x in tensors.items()}


def _first_slots(request: Request) -> Tensor:
    """The first that each sequence's queries see."""
    layout = request.layout
    pad: Any = 0 if layout.cache_leftpad is None else layout.cache_leftpad
    keys = (layout.seqused_k if request.new.k_new is None else lengths_after(request)) - pad
    queries = request.seqlen_q if layout.cu_seqlens_q is None else layout.cu_seqlens_q.diff()
    first, _ = visible_keys(request, keys - (queries if layout.seqused_q is None else layout.seqused_q), keys)
    return first + pad
