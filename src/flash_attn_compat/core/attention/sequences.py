"""Where each sequence's tokens lie. Reading that on the host is also what checks the index values."""

from functools import lru_cache
from itertools import pairwise
from operator import add, attrgetter, sub
from typing import NamedTuple

import torch
from torch import Tensor

from .request import Request

INDEX_FIELDS = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "cache_leftpad", "cache_batch_idx")
INDEX_TENSORS = attrgetter(*INDEX_FIELDS)


class Sequence(NamedTuple):
    """A row indexes the batch axis of q, and of k or block_table. A packed tensor counts as a single row."""

    q_row: int
    q_start: int
    seqlen_q: int
    k_row: int
    k_start: int
    seqlen_k: int


Sequences = tuple[Sequence, ...]
Values = tuple[int, ...]


def sequences(request: Request, seqused_k: Values | None = None) -> Sequences:
    """Every sequence of the batch, with `seqused_k` in place of the request's. Raises unless all lie in the tensors."""
    table, mask = request.block_table, request.block_mask
    indices = [x if x is None else tuple(x.tolist()) for x in INDEX_TENSORS(request)]
    if seqused_k is not None:
        indices[INDEX_FIELDS.index("seqused_k")] = seqused_k
    found = _locate(
        request.q.shape, request.k.shape, None if table is None else table.shape,
        request.max_seqlen_q, request.max_seqlen_k, request.from_cache, *indices,
    )  # fmt: skip
    if mask is not None:
        _check_longest("the query extent of block_mask", mask.shape[2] * request.block_q, [s.seqlen_q for s in found])
        _check_longest("the key extent of block_mask", mask.shape[3] * request.block_k, [s.seqlen_k for s in found])
    if table is not None:
        _check_pages(table, request.k.shape[0], request.page_size, found)
    return found


# Keyed on the values, so a refilled tensor is safe. The layers of a model ask for the same one after another.
@lru_cache(maxsize=8)
def _locate(
    q_shape: torch.Size,
    k_shape: torch.Size,
    table_shape: torch.Size | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    from_cache: bool,
    *indices: Values | None,
) -> Sequences:
    cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, cache_leftpad, cache_batch_idx = indices
    batch = q_shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    q_rows, q_starts, q_lengths = _extents("cu_seqlens_q", cu_seqlens_q, batch, q_shape[-3])
    if table_shape is None:
        k_rows, k_starts, k_lengths = _extents("cu_seqlens_k", cu_seqlens_k, batch, k_shape[-3])
    else:
        capacity = k_shape[1] * table_shape[1]
        k_rows, k_starts, k_lengths = _extents("block_table", None, batch, capacity)
        if cu_seqlens_k is not None:
            k_lengths = _lengths_between("cu_seqlens_k", cu_seqlens_k, None)
            _check_longest("the capacity of block_table", capacity, k_lengths)
    if seqused_q is not None:
        q_lengths = in_range("seqused_q", seqused_q, q_lengths, "the capacity")
    if seqused_k is not None:
        k_lengths = in_range("cache_seqlens" if from_cache else "seqused_k", seqused_k, k_lengths, "the capacity")
    if cache_batch_idx is not None:
        last_row = (table_shape or k_shape)[0] - 1
        k_rows = in_range("cache_batch_idx", cache_batch_idx, [last_row] * batch, "the last row")
    if cache_leftpad is not None:
        in_range("cache_leftpad", cache_leftpad, k_lengths, "the slots in use")
        k_starts, k_lengths = list(map(add, k_starts, cache_leftpad)), list(map(sub, k_lengths, cache_leftpad))
    if max_seqlen_q >= 0:
        _check_longest("max_seqlen_q", max_seqlen_q, q_lengths)
    if max_seqlen_k >= 0:
        _check_longest("max_seqlen_k", max_seqlen_k, k_lengths)
    return tuple(map(Sequence, q_rows, q_starts, q_lengths, k_rows, k_starts, k_lengths))


def _extents(name: str, cu_seqlens: Values | None, batch: int, room: int) -> tuple[list[int], list[int], list[int]]:
    """Rows, starts and lengths."""
    if cu_seqlens is None:
        return list(range(batch)), [0] * batch, [room] * batch
    return [0] * batch, list(cu_seqlens[:-1]), _lengths_between(name, cu_seqlens, room)


def read_offsets(name: str, cu_seqlens: Tensor, total: int) -> list[int]:
    offsets: list[int] = cu_seqlens.tolist()
    _lengths_between(name, offsets, total)
    return offsets


def _lengths_between(name: str, offsets: Values | list[int], total: int | None) -> list[int]:
    if offsets[0] != 0:
        raise ValueError(f"{name}[0] = {offsets[0]}; offsets must start at 0")
    for index, (before, after) in enumerate(pairwise(offsets)):
        if after < before:
            raise ValueError(
                f"{name}[{index + 1}] = {after} is less than {name}[{index}] = {before}; offsets must not decrease"
            )
    if total is not None and offsets[-1] > total:
        raise ValueError(f"{name}[{len(offsets) - 1}] = {offsets[-1]}; offsets must not exceed the {total} tokens")
    return list(map(sub, offsets[1:], offsets))


def in_range(name: str, values: Values | list[int], limits: list[int], meaning: str) -> list[int]:
    for index, (value, limit) in enumerate(zip(values, limits, strict=True)):
        if not 0 <= value <= limit:
            raise ValueError(f"{name}[{index}] = {value}; it must be from 0 to {limit}, {meaning}")
    return list(values)


def locate_tokens(cu_seqlens: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence and its place in it, with no host read. Tail padding joins the last sequence."""
    tokens = torch.arange(total, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    return sequence, tokens - cu_seqlens[sequence]


def padding_of(x: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None = None) -> Tensor:
    """Which tokens of x (..., token, head, d) belong to no sequence, with no host read."""
    if cu_seqlens is not None and seqused is not None:
        sequence, step = locate_tokens(cu_seqlens, len(x))
        return step >= seqused[sequence]
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is not None:
        return tokens >= cu_seqlens.select(0, -1)  # indexing a fake CUDA tensor needs a CUDA build
    assert seqused is not None
    return tokens >= seqused.unsqueeze(1)


def key_slots(request: Request, row: int | Tensor, slots: Tensor) -> tuple[int | Tensor, Tensor]:
    """Where slots of a row lie in the first two axes of k and v."""
    if request.block_table is None:
        return row, slots
    return request.block_table[row, slots // request.page_size], slots % request.page_size


def _check_longest(name: str, bound: int, lengths: list[int]) -> None:
    if (longest := max(lengths, default=0)) > bound:
        raise ValueError(f"{name} is {bound}; it must cover the {longest} tokens of sequence {lengths.index(longest)}")


def _check_pages(block_table: Tensor, pages: int, page_size: int, found: Sequences) -> None:
    table = block_table.cpu().numpy()
    invalid = (table < 0) | (table >= pages)
    if not invalid.any():
        return
    for sequence in found:
        first, end = sequence.k_start // page_size, -(-(sequence.k_start + sequence.seqlen_k) // page_size)
        if sequence.seqlen_k and (used := invalid[sequence.k_row, first:end]).any():
            column = first + int(used.argmax())
            raise ValueError(
                f"block_table[{sequence.k_row}, {column}] = {table[sequence.k_row, column]}; "
                f"a page in use must be from 0 to {pages - 1}"
            )
