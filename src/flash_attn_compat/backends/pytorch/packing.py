"""Every layout of sequences as offsets into packed tensors, worked out on the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.attention.request import AnyCall, Facts, Request
from ...core.attention.sequences import INDEX_TENSORS

MAX_BATCH = 2**15 - 1  # CUDA's grid takes twice as many, and the efficient operator may split each sequence in two
FEW_TOKENS = 2**16  # padding up to this many costs too little memory to matter


class Packing(NamedTuple):
    q: Tensor  # (total_q, H, D)
    k: Tensor  # (total_k, Hk, D), or pages with block_table
    v: Tensor
    cu_seqlens_q: Tensor
    starts_k: Tensor  # (B + 1,) each sequence's first key. Without seqlens_k, they are offsets
    seqlens_k: Tensor | None
    block_table: Tensor | None = None


def is_dense(facts: AnyCall) -> bool:
    return all(x is None for x in (*INDEX_TENSORS(facts), facts.block_table))


def is_packed(facts: Facts) -> bool:
    """Whether the call is in the operators' own packed form: two sets of int32 offsets, and no other index."""
    offsets = facts.cu_seqlens_q, facts.cu_seqlens_k
    others = facts._replace(cu_seqlens_q=None, cu_seqlens_k=None)
    return is_dense(others) and all(x is not None and x.dtype is torch.int32 for x in offsets)


def can_gather(facts: Facts) -> bool:
    """Whether a copy of each sequence's pages, as long as the longest may be, would be no larger than the cache."""
    return not facts.page_size or facts.batch * facts.seqlen_k <= max(facts.k.shape[:2].numel(), FEW_TOKENS)


def pack(request: Request, keep_pages: bool = False) -> Packing:
    """Pages are gathered, unless the operator can follow the table itself."""
    q, k, v = request.q, request.k, request.v
    starts, lengths, rows = request.cu_seqlens_k, request.seqused_k, request.cache_batch_idx
    if request.cu_seqlens_q is None:
        batch, seqlen_q, _, _ = q.shape
        q, cu_seqlens_q = q.flatten(0, 1), _steps(batch, seqlen_q, q.device)
    else:
        batch, cu_seqlens_q = request.cu_seqlens_q.shape[0] - 1, _int32(request.cu_seqlens_q)
    if lengths is None and (request.block_table is not None or request.cache_leftpad is not None or rows is not None):
        lengths = cu_seqlens_q.new_full((batch,), request.capacity) if starts is None else starts.diff()

    if request.block_table is not None:
        assert lengths is not None
        table = request.block_table
        if rows is not None or table.shape[0] > batch:
            table = table[:batch] if rows is None else table[rows]
        if keep_pages:  # offsets of keys are required, though pages ignore them
            return Packing(q, k, v, cu_seqlens_q, cu_seqlens_q, _int32(lengths), _int32(table))
        if request.cache_leftpad is None:
            table = table[:, : -(-request.seqlen_k // request.page_size)]
        table = table.clamp(0, len(k) - 1)  # entries past a sequence's end may hold anything
        k, v, rows = k[table].flatten(1, 2), v[table].flatten(1, 2), None
    if k.dim() == 4:
        starts = _steps(batch, k.shape[1], k.device) if rows is None else pad(rows, (0, 1)) * k.shape[1]
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    assert starts is not None
    if request.cache_leftpad is not None:
        starts, lengths = starts + pad(request.cache_leftpad, (0, 1)), lengths - request.cache_leftpad  # type: ignore[operator]
    return Packing(q, k, v, cu_seqlens_q, _int32(starts), lengths if lengths is None else _int32(lengths))


def packed_lse(lse: Tensor) -> Tensor:
    """(H, total_q) from a request's layout."""
    return lse if lse.dim() == 2 else lse.transpose(0, 1).flatten(1)


def unpack(request: Request, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Back to the request's layout."""
    if request.cu_seqlens_q is None:
        batch, seqlen, heads, _ = request.q.shape
        out = out.view(batch, seqlen, heads, -1)
        lse = lse if lse is None else lse.unflatten(1, (batch, seqlen)).transpose(0, 1)
    return out, lse if lse is None else lse.contiguous()


def _steps(count: int, size: int, device: torch.device) -> Tensor:
    """The offsets of `count` sequences of one size."""
    return torch.arange(0, count * size + 1, size, dtype=torch.int32, device=device)


def _int32(x: Tensor) -> Tensor:
    return (x if x.dtype is torch.int32 else x.int()).contiguous()
