"""What npu_fused_infer_attention_score asks of a cache in all its layouts, and the block table that it takes."""

from math import prod
from typing import Any

import torch

from ..._core.attention.indexing import take
from ..._core.attention.request import AnyCall, Request
from ..._core.attention.transfers import upload
from .tokens import Batch, Live, longest

_MAX_ROW_WIDTH = 65535  # the channels of all heads of one token
_MAX_ELEMENTS = 2**31 - 1


def is_plain_inference(call: AnyCall) -> bool:
    return (
        call.q.dtype != torch.float32
        and not (call.options.needs_grad or call.scores.dropout_p)
        and call.scores.alibi_slopes is None
    )


def fits_pool(call: AnyCall) -> bool:
    largest = max(prod(call.k.shape), prod(call.v.shape))
    return call.heads_k * call.head_dim <= _MAX_ROW_WIDTH and largest <= _MAX_ELEMENTS


def can_hide_first_keys(batch: Batch) -> bool:
    """The operator reads from the start of a row or a page. The window can hide earlier keys of a page.

    It cannot hide left padding, which may hold NaN. Nor is a whole row read for the sake of a window.
    """
    request, live = batch
    if not request.page_size:
        return not any(s.k_start for s in live.values())
    return request.layout.cache_leftpad is None or not any(s.k_start % request.page_size for s in live.values())


def from_page_starts(request: Request, live: Live) -> Live:
    """Each sequence with the earlier keys of its first page. Masks count from the end, so they mean the same."""
    extended = {}
    for index, s in live.items():
        earlier = s.k_start % request.page_size if request.page_size else 0
        extended[index] = s._replace(k_start=s.k_start - earlier, seqlen_k=s.seqlen_k + earlier)
    return extended


def pool_covers(request: Request, live: Live) -> bool:
    """The operator counts a shared page once for each sequence, and needs a pool at least that large."""
    return sum(-(-s.seqlen_k // request.page_size) for s in from_page_starts(request, live).values()) <= len(request.k)


def table(request: Request, live: Live) -> torch.Tensor:
    """The pages of sequences that start where a page does."""
    assert request.layout.block_table is not None
    rows, starts = torch.tensor([(s.k_row, s.k_start) for s in live.values()], device="cpu").T.unsqueeze(2)
    columns = starts // request.page_size + torch.arange(-(-longest(live)[1] // request.page_size), device="cpu")
    index = torch.stack([rows.expand_as(columns), columns.clamp(max=request.layout.block_table.shape[1] - 1)])
    pages = take(request.layout.block_table, upload(index, request.q.device).unbind())
    return pages.clamp(0, len(request.k) - 1).int()  # an unused entry may hold anything, and the operator checks none


def table_options(request: Request, live: Live) -> dict[str, Any]:
    return {"block_table": table(request, live), "block_size": request.page_size}
