"""Every layout of sequences as offsets into packed tensors, worked out on the device."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from ..._core.attention.request import AnyCall, Request
from ..common.layouts import even_offsets, key_lengths, normalized, with_packed_queries

MAX_BATCH = 2**15 - 1  # CUDA's grid takes twice as many, and the efficient operator may split each sequence in two


class Packing(NamedTuple):
    q: Tensor  # (total_q, H, D)
    k: Tensor  # (total_k, Hk, D), or pages with block_table
    v: Tensor
    cu_seqlens_q: Tensor
    starts_k: Tensor  # (B + 1,) each sequence's first key. Without seqlens_k, they are offsets
    seqlens_k: Tensor | None
    block_table: Tensor | None = None


def has_packed_keys(call: AnyCall) -> bool:
    """Otherwise `pack` flattens the rows of a cache, which copies one that is strided."""
    return call.layout.cu_seqlens_k is not None and call.layout.block_table is None


def pack(request: Request, keep_pages: bool = False) -> Packing:
    """Pages are gathered, unless the operator can follow the table itself."""
    request = with_packed_queries(normalized(request))
    q, k, v, cu_seqlens_q, table = (
        request.q,
        request.k,
        request.v,
        request.layout.cu_seqlens_q,
        request.layout.block_table,
    )
    starts, lengths, rows = request.layout.cu_seqlens_k, request.layout.seqused_k, request.layout.cache_batch_idx
    assert cu_seqlens_q is not None
    if table is not None and keep_pages:  # offsets of keys are required, though pages ignore them
        return Packing(q, k, v, cu_seqlens_q, cu_seqlens_q, lengths, table)
    if table is not None:
        if request.layout.cache_leftpad is None:
            table = table[:, : -(-request.seqlen_k // request.page_size)]
        table = table.clamp(0, len(k) - 1)  # entries past a sequence's end may hold anything
        k, v = k[table].flatten(1, 2), v[table].flatten(1, 2)
    if rows is not None:
        starts, lengths = pad(rows, (0, 1)) * k.shape[1], key_lengths(request)
    elif starts is None:
        starts = even_offsets(request.batch, k.shape[1], k.device)
    if request.layout.cache_leftpad is not None:
        starts, lengths = (
            starts + pad(request.layout.cache_leftpad, (0, 1)),
            key_lengths(request) - request.layout.cache_leftpad,
        )
    return Packing(q, k.flatten(0, -3), v.flatten(0, -3), cu_seqlens_q, starts, lengths)


def packed_lse(lse: Tensor) -> Tensor:
    """(H, total_q) from a request's layout."""
    return lse if lse.dim() == 2 else lse.transpose(0, 1).flatten(1)


def unpack(request: Request, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Back to the request's layout."""
    if request.layout.cu_seqlens_q is not None:
        return out, lse
    axes = request.q.shape[:2]
    return out.unflatten(0, axes), lse if lse is None else lse.unflatten(1, axes).transpose(0, 1)
