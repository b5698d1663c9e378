"""Where each sequence's tokens lie. Reading that on the host is also what checks the index values."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .request import Request


class Sequence(NamedTuple):
    """A row indexes the batch axis of q, and of k or block_table. A packed tensor counts as a single row."""

    q_row: int
    q_start: int
    seqlen_q: int
    k_row: int
    k_start: int
    seqlen_k: int


def sequences(request: Request) -> list[Sequence]:
    """Every sequence of the batch. Raises unless all of them lie inside the tensors."""
    batch = request.batch
    q_rows, q_starts, q_lengths = _extents(request, "q", batch, request.cu_seqlens_q, request.seqused_q)
    k_rows, k_starts, k_lengths = _extents(request, "k", batch, request.cu_seqlens_k, request.seqused_k)
    if request.cache_batch_idx is not None:
        rows = len(request.k if request.block_table is None else request.block_table)
        k_rows = read_in_range("cache_batch_idx", request.cache_batch_idx, [rows - 1] * batch, "the last row")
    if request.cache_leftpad is not None:
        pads = read_in_range("cache_leftpad", request.cache_leftpad, k_lengths, "the slots in use")
        k_starts = [start + pad for start, pad in zip(k_starts, pads, strict=True)]
        k_lengths = [length - pad for length, pad in zip(k_lengths, pads, strict=True)]
    found = list(map(Sequence, q_rows, q_starts, q_lengths, k_rows, k_starts, k_lengths))
    if request.max_seqlen_q >= 0:
        _check_longest("max_seqlen_q", request.max_seqlen_q, q_lengths)
    if request.max_seqlen_k >= 0:
        _check_longest("max_seqlen_k", request.max_seqlen_k, k_lengths)
    if request.block_mask is not None:
        _check_longest("the query extent of block_mask", request.block_mask.shape[2] * request.block_q, q_lengths)
        _check_longest("the key extent of block_mask", request.block_mask.shape[3] * request.block_k, k_lengths)
    if request.block_table is not None:
        _check_pages(request.block_table, len(request.k), request.page_size, found)
    return found


def read_offsets(name: str, cu_seqlens: Tensor, total: int | None) -> list[int]:
    offsets: list[int] = cu_seqlens.tolist()
    if offsets[0] != 0:
        raise ValueError(f"{name}[0] = {offsets[0]}; offsets must start at 0")
    for index, (before, after) in enumerate(pairwise(offsets)):
        if after < before:
            raise ValueError(
                f"{name}[{index + 1}] = {after} is less than {name}[{index}] = {before}; offsets must not decrease"
            )
    if total is not None and offsets[-1] > total:
        raise ValueError(f"{name}[{len(offsets) - 1}] = {offsets[-1]}; offsets must not exceed the {total} tokens")
    return offsets


def read_in_range(name: str, tensor: Tensor, limits: list[int], meaning: str) -> list[int]:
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


def key_slots(request: Request, row: int | Tensor, slots: Tensor) -> tuple[int | Tensor, Tensor]:
    """Where slots of a row lie in the first two axes of k and v."""
    if request.block_table is None:
        return row, slots
    return request.block_table[row, slots // request.page_size], slots % request.page_size


def _extents(
    request: Request, side: str, batch: int, cu_seqlens: Tensor | None, seqused: Tensor | None
) -> tuple[list[int], list[int], list[int]]:
    room = request.q.shape[-3] if side == "q" else request.capacity
    rows, starts, lengths = list(range(batch)), [0] * batch, [room] * batch
    if cu_seqlens is not None:
        paged = side == "k" and request.block_table is not None
        offsets = read_offsets(f"cu_seqlens_{side}", cu_seqlens, None if paged else room)
        lengths = [after - before for before, after in pairwise(offsets)]
        if paged:
            _check_longest("the capacity of block_table", room, lengths)
        else:
            rows, starts = starts, offsets[:-1]
    if seqused is not None:
        lengths = read_in_range(request.label(f"seqused_{side}"), seqused, lengths, "the capacity")
    return rows, starts, lengths


def _check_longest(name: str, bound: int, lengths: list[int]) -> None:
    if (longest := max(lengths, default=0)) > bound:
        raise ValueError(f"{name} is {bound}; it must cover the {longest} tokens of sequence {lengths.index(longest)}")


def _check_pages(block_table: Tensor, pages: int, page_size: int, found: list[Sequence]) -> None:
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
