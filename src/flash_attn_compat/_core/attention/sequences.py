"""Where each sequence's tokens lie. Reading that on the host is also what checks the index values."""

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


def sequences(request: Request, added: list[int] | None = None) -> Sequences:
    """Every sequence of the batch. Raises unless all lie in the tensors.

    `added` counts the tokens that are about to be appended to each sequence, and that `seqused_k` does not yet count.
    """
    batch, table, mask = request.batch, request.block_table, request.block_mask
    q_rows, q_starts, q_lengths = _extents("cu_seqlens_q", request.cu_seqlens_q, batch, request.q.shape[-3])
    k_rows, k_starts, k_lengths = _extents(
        "cu_seqlens_k", request.cu_seqlens_k if table is None else None, batch, request.capacity
    )
    if table is not None and request.cu_seqlens_k is not None:
        k_lengths = _lengths_between("cu_seqlens_k", request.cu_seqlens_k.tolist(), None)
        _check_longest(f"the capacity of {request.label('block_table')}", request.capacity, k_lengths)
    if request.seqused_q is not None:
        q_lengths = in_range("seqused_q", request.seqused_q, q_lengths, "the capacity")
    if request.seqused_k is not None:
        k_lengths = in_range(request.label("seqused_k"), request.seqused_k, k_lengths, "the capacity")
    if request.cache_batch_idx is not None:
        last_row = len(request.k if table is None else table) - 1
        k_rows = in_range(request.label("cache_batch_idx"), request.cache_batch_idx, [last_row] * batch, "the last row")
    if added is not None:
        _check_room(request, k_lengths, added)
    if request.cache_leftpad is not None:
        pads = in_range(request.label("cache_leftpad"), request.cache_leftpad, k_lengths, "the slots in use")
        k_starts, k_lengths = list(map(add, k_starts, pads)), list(map(sub, k_lengths, pads))
    if added is not None:
        k_lengths = list(map(add, k_lengths, added))
    if request.max_seqlen_q >= 0:
        _check_longest("max_seqlen_q", request.max_seqlen_q, q_lengths)
    if request.max_seqlen_k >= 0:
        _check_longest("max_seqlen_k", request.max_seqlen_k, k_lengths)
    if mask is not None:
        _check_longest("the query extent of block_mask", mask.shape[2] * request.block_q, q_lengths)
        _check_longest("the key extent of block_mask", mask.shape[3] * request.block_k, k_lengths)
    found = tuple(map(Sequence, q_rows, q_starts, q_lengths, k_rows, k_starts, k_lengths))
    left_on_device = (
        table is not None and not table.is_cpu and request.seqused_k is not None and request.seqused_k.is_cpu
    )
    if table is not None and not left_on_device:  # see transfers.downloaded
        _check_pages(request, table, found, added or [0] * batch)
    return found


def _extents(name: str, cu_seqlens: Tensor | None, batch: int, room: int) -> tuple[list[int], list[int], list[int]]:
    """Rows, starts and lengths."""
    if cu_seqlens is None:
        return list(range(batch)), [0] * batch, [room] * batch
    offsets = cu_seqlens.tolist()
    return [0] * batch, offsets[:-1], _lengths_between(name, offsets, room)


def read_offsets(name: str, cu_seqlens: Tensor, total: int) -> list[int]:
    offsets: list[int] = cu_seqlens.tolist()
    _lengths_between(name, offsets, total)
    return offsets


def _lengths_between(name: str, offsets: list[int], total: int | None) -> list[int]:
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


def in_range(name: str, tensor: Tensor, limits: list[int], meaning: str) -> list[int]:
    values: list[int] = tensor.tolist()
    for index, (value, limit) in enumerate(zip(values, limits, strict=True)):
        if not 0 <= value <= limit:
            raise ValueError(f"{name}[{index}] = {value}; it must be from 0 to {limit}, {meaning}")
    return values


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


def _check_room(request: Request, lengths: list[int], added: list[int]) -> None:
    capacity, cache = request.capacity, request.label("k" if request.block_table is None else "block_table")
    for index, (length, count) in enumerate(zip(lengths, added, strict=True)):
        if length + count > capacity:
            raise ValueError(
                f"cache_seqlens[{index}] = {length}, and k adds {count}; "
                f"the sum must not exceed the capacity of {cache}, {capacity}"
            )


def _check_pages(request: Request, block_table: Tensor, found: Sequences, added: list[int]) -> None:
    """A page is in use if it holds a key that a query sees, or a new token. Servers free those outside the window."""
    table, pages, page_size = block_table.cpu().numpy(), len(request.k), request.page_size
    invalid = (table < 0) | (table >= pages)
    if not invalid.any():
        return
    for sequence, count in zip(found, added, strict=True):
        first_key = min(_first_visible_key(request, sequence), sequence.seqlen_k - count)
        first, end = (
            (sequence.k_start + first_key) // page_size,
            -(-(sequence.k_start + sequence.seqlen_k) // page_size),
        )
        if first_key < sequence.seqlen_k and (used := invalid[sequence.k_row, first:end]).any():
            column = first + int(used.argmax())
            raise ValueError(
                f"{request.label('block_table')}[{sequence.k_row}, {column}] = {table[sequence.k_row, column]}; "
                f"a page in use must be from 0 to {pages - 1}"
            )


def _first_visible_key(request: Request, sequence: Sequence) -> int:
    """The first key that the first query sees: `masking.visible_keys` for one row, on the host."""
    diagonal = sequence.seqlen_k - sequence.seqlen_q
    in_window = diagonal - request.window_left if request.window_left >= 0 else 0
    in_chunk = diagonal - diagonal % request.attention_chunk if request.attention_chunk else 0
    return max(in_window, in_chunk, 0) if sequence.seqlen_q else sequence.seqlen_k
