"""Fewer ways to say where the sequences lie. All of it is worked out on the device, and no cache is copied."""

from typing import Any

import torch
from torch import Tensor

from ..._core.attention.request import AnyCall, Request
from ..._core.attention.sequences import INDEX_FIELDS
from ..._core.dispatch.fields import mapped, replaced
from .tensors import compact

_INDICES = (*INDEX_FIELDS, "block_table")


def is_dense(call: AnyCall) -> bool:
    return all(getattr(call.layout, field) is None for field in _INDICES)


def normalized(request: Request) -> Request:
    """The same call, with int32 indices and no spare rows of a cache.

    Pages come with one row of the table for each sequence, and with their lengths in `seqused_k` alone.
    """
    changes: dict[str, Any] = {}
    layout, batch = request.layout, request.batch
    table, rows = layout.block_table, layout.cache_batch_idx
    if table is not None:
        table = table.narrow(0, 0, batch) if rows is None else table.index_select(0, rows)
        if request.mask.window_left >= 0 or request.mask.attention_chunk:
            # A server may have freed the pages before the window, and a kernel's first tile reaches into them.
            table = table.clamp(0, len(request.k) - 1)
        changes = {"block_table": table, "cache_batch_idx": None, "cu_seqlens_k": None}
    elif layout.cu_seqlens_k is None and rows is None:
        changes = {"k": request.k.narrow(0, 0, batch), "v": request.v.narrow(0, 0, batch)}
    if table is not None or layout.cache_leftpad is not None:
        changes["seqused_k"] = key_lengths(request)
    request = replaced(request, **changes)
    return replaced(request, layout=mapped(request.layout, lambda _, x: compact(x)))


def key_lengths(request: Request) -> Tensor:
    """The slots in use, left padding included."""
    if request.layout.seqused_k is not None:
        return request.layout.seqused_k
    if request.layout.cu_seqlens_k is not None:
        return request.layout.cu_seqlens_k.diff()
    return torch.full((request.batch,), request.capacity, dtype=torch.int32, device=request.k.device)


def even_offsets(count: int, size: int, device: torch.device) -> Tensor:
    """The offsets of `count` sequences of one size."""
    return torch.arange(0, count * size + 1, size, dtype=torch.int32, device=device)


def with_packed_queries(request: Request) -> Request:
    if request.layout.cu_seqlens_q is not None:
        return request
    batch, seqlen = request.q.shape[:2]
    offsets = even_offsets(batch, seqlen, request.q.device)
    return request._replace(q=request.q.flatten(0, 1), cu_seqlens_q=offsets, max_seqlen_q=seqlen)
