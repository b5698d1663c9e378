"""Where each sequence's tokens lie. Reading that on the host is also what checks the index values."""

from itertools import pairwise
from operator import add, sub
from typing import NamedTuple

import torch
from torch import Tensor

from .request import Request

INDEX_FIELDS = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "cache_leftpad", "cache_batch_idx")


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
    layout = request.layout
    batch, table = request.batch, layout.block_table
    q_rows, q_starts, q_lengths = _extents("cu_seqlens_q", layout.cu_seqlens_q, batch, request.q.shape[-3])
    k_rows, k_starts, k_lengths = _extents(
        "cu_seqlens_k", layout.cu_seqlens_k if table is None else None, batch, request.capacity
    )
    if table is not None and layout.cu_seqlens_k is not None:
        k_lengths = lengths_between("cu_seqlens_k", layout.cu_seqlens_k.tolist(), None)
        _check_longest(f"the capacity of {request.label('block_table')}", request.capacity, k_lengths)
    if layout.seqused_q is not None:
        q_lengths = in_range("seqused_q", layout.seqused_q, q_lengths, "the capacity")
    if layout.seqused_k is not None:
        k_lengths = in_range(request.label("seqused_k"), layout.seqused_k, k_lengths, "the capacity")
    if layout.cache_batch_idx is not None:
        last_row = len(request.k if table is None else table) - 1
        k_rows = in_range(request.label("cache_batch_idx"), layout.cache_batch_idx, [last_row] * batch, "the last row")
    if added is not None:
        _check_room(request, k_lengths, added)
    if layout.cache_leftpad is not None:
        pads = in_range(request.label("cache_leftpad"), layout.cache_leftpad, k_lengths, "the slots in use")
        k_starts, k_lengths = list(map(add, k_starts, pads)), list(map(sub, k_lengths, pads))
    if added is not None:
        k_lengths = list(map(add, k_lengths, added))
    if layout.max_seqlen_q >= 0:
        _check_longest("max_seqlen_q", layout.max_seqlen_q, q_lengths)
    if layout.max_seqlen_k >= 0:
        _check_longest("max_seqlen_k", layout.max_seqlen_k, k_lengths)
    _check_masks_cover(request, q_lengths, k_lengths)
    found = tuple(map(Sequence, q_rows, q_starts, q_lengths, k_rows, k_starts, k_lengths))
    left_on_device = table is not None and not table.is_cpu and layout.seqused_k is not None and layout.seqused_k.is_cpu
    if table is not None and not left_on_device:  # see transfers.downloaded
        _check_pages(request, table, found, added or [0] * batch)
    if (ranges := request.mask.key_ranges) is not None and ranges.is_cpu:
        _check_ranges(ranges, found)
    return found


def _extents(name: str, cu_seqlens: Tensor | None, batch: int, room: int) -> tuple[list[int], list[int], list[int]]:
    """Rows, starts and lengths."""
    if cu_seqlens is None:
        return list(range(batch)), [0] * batch, [room] * batch
    offsets = cu_seqlens.tolist()
    return [0] * batch, offsets[:-1], lengths_between(name, offsets, room)


def read_offsets(name: str, cu_seqlens: Tensor, total: int) -> list[int]:
    """For the delta rule, whose first sequence starts at the first token."""
    offsets: list[int] = cu_seqlens.tolist()
    if offsets[0] != 0:
        raise ValueError(f"{name}[0] = {offsets[0]}; offsets must start at 0")
    lengths_between(name, offsets, total)
    return offsets


def lengths_between(name: str, offsets: list[int], total: int | None) -> list[int]:
    if offsets[0] < 0:
        raise ValueError(f"{name}[0] = {offsets[0]}; offsets must not be negative")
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
    """Each packed token's sequence and its place in it, with no host read. Padding joins the nearest sequence."""
    tokens = torch.arange(total, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    return sequence, tokens - cu_seqlens[sequence]


def padding_of(x: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None = None) -> Tensor:
    """Which tokens of x (..., token, head, d) belong to no sequence, with no host read."""
    if cu_seqlens is not None and seqused is not None:
        sequence, step = locate_tokens(cu_seqlens, len(x))
        return (step < 0) | (step >= seqused[sequence])
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is not None:
        first, end = cu_seqlens.select(0, 0), cu_seqlens.select(0, -1)  # indexing a fake CUDA tensor needs a CUDA build
        return (tokens < first) | (tokens >= end)
    assert seqused is not None
    return tokens >= seqused.unsqueeze(1)


def key_slots(request: Request, row: int | Tensor, slots: Tensor) -> tuple[int | Tensor, Tensor]:
    """Where slots of a row lie in the first two axes of k and v."""
    if request.layout.block_table is None:
        return row, slots
    return request.layout.block_table[row, slots // request.page_size], slots % request.page_size


def _check_longest(name: str, bound: int, lengths: list[int]) -> None:
    if (longest := max(lengths, default=0)) > bound:
        raise ValueError(f"{name} is {bound}; it must cover the {longest} tokens of sequence {lengths.index(longest)}")


def _check_masks_cover(request: Request, q_lengths: list[int], k_lengths: list[int]) -> None:
    mask = request.mask
    if mask.block_mask is not None:
        _check_longest("the query extent of block_mask", mask.block_mask.shape[2] * mask.block_q, q_lengths)
        _check_longest("the key extent of block_mask", mask.block_mask.shape[3] * mask.block_k, k_lengths)
    if mask.tree_mask is not None:
        _check_longest("the query extent of tree_mask", mask.tree_mask.shape[1], q_lengths)
    for field, x in ("attn_mask", mask.attn_mask), ("attn_bias", request.scores.attn_bias):
        sizes = () if x is None else reversed(x.shape)
        for axis, lengths, size in zip(("key", "query"), (k_lengths, q_lengths), sizes, strict=False):
            if size != 1:
                _check_longest(f"the {axis} extent of {request.label(field)}", size, lengths)


def _check_ranges(key_ranges: Tensor, found: Sequences) -> None:
    for index, sequence in enumerate(found):
        row = () if key_ranges.dim() == 2 else (index % len(key_ranges),)
        ranges = key_ranges[row][sequence.q_start : sequence.q_start + sequence.seqlen_q]
        if (outside := ((ranges < 0) | (ranges > sequence.seqlen_k)).any(1)).any():
            query = int(outside.byte().argmax())
            raise ValueError(
                f"key_ranges{[*row, sequence.q_start + query]} = {ranges[query].tolist()}; "
                f"both ends must be from 0 to {sequence.seqlen_k}, the keys of sequence {index}"
            )


def _check_room(request: Request, lengths: list[int], added: list[int]) -> None:
    capacity, cache = request.capacity, request.label("k" if request.layout.block_table is None else "block_table")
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
    in_window = diagonal - request.mask.window_left if request.mask.window_left >= 0 else 0
    in_chunk = diagonal - diagonal % request.mask.attention_chunk if request.mask.attention_chunk else 0
    return max(in_window, in_chunk, 0) if sequence.seqlen_q else sequence.seqlen_k
