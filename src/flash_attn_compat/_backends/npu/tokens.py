"""Moving tokens between the caller's layouts and the operators' own.

The operators reject empty sequences and rows that see no key, or leave their results undefined. So they never get
any. Results are passed around flat, as (token, head, ...) over all of q's leading axes.
"""

from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.attention.quantization import read_tokens
from ..._core.attention.request import AnyCall, Request
from ..._core.attention.sequences import Sequence, key_slots, sequences
from ..._core.attention.transfers import downloaded, on_host, upload

Live = dict[int, Sequence]  # the sequences that have work to do, by their place in the batch
Index = slice | Tensor  # along a flat token axis; a tensor is on the device


class Batch(NamedTuple):
    request: Request
    live: Live


def read_batch(request: Request) -> Batch:
    """Read and check the index tensors."""
    found = sequences(on_host(downloaded(request)))
    return Batch(request, {i: s for i, s in enumerate(found) if s.seqlen_q and s.seqlen_k})


def trimmed(batch: Batch) -> Batch:
    """Without the first queries, if they see no key, and the first keys, if no query sees them.

    Masks and ALiBi count from a sequence's end, so they mean the same afterwards.
    """
    left, right = batch.request.mask.window_left, batch.request.mask.window_right
    live = {}
    for index, (q_row, q_start, seqlen_q, k_row, k_start, seqlen_k) in batch.live.items():
        skipped = max(0, seqlen_q - seqlen_k - right) if right >= 0 else 0
        unseen = max(0, seqlen_k - seqlen_q - left) if left >= 0 else 0
        live[index] = Sequence(q_row, q_start + skipped, seqlen_q - skipped, k_row, k_start + unseen, seqlen_k - unseen)
    return batch._replace(live=live)


def is_uniform(live: Live) -> bool:
    return len({(s.seqlen_q, s.seqlen_k) for s in live.values()}) == 1


def longest(live: Live) -> tuple[int, int]:
    return max(s.seqlen_q for s in live.values()), max(s.seqlen_k for s in live.values())


def grouped(live: Live, key: Callable[[Sequence], Hashable]) -> list[Live]:
    groups: dict[Hashable, Live] = {}
    for index, sequence in live.items():
        groups.setdefault(key(sequence), {})[index] = sequence
    return list(groups.values())


def spread(lengths: Iterable[int]) -> tuple[Tensor, Tensor]:
    """For runs laid end to end: each element's run, and its place in that run. On the host."""
    counts = torch.tensor(list(lengths), device="cpu")
    run = torch.repeat_interleave(counts)
    return run, torch.arange(len(run), device="cpu") - (counts.cumsum(0) - counts)[run]


def integers(values: Iterable[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A list on the device. `torch.tensor` would wait for the device, and so would a list as an index."""
    return upload(torch.tensor(list(values), dtype=dtype, device="cpu"), device)


def query_index(request: Request, live: Live) -> Index:
    return _runs(request.q, [(s.q_row, s.q_start, s.seqlen_q) for s in live.values()])


def key_index(request: Request, live: Live) -> Index:
    """For keys that are not paged."""
    return _runs(request.k, [(s.k_row, s.k_start, s.seqlen_k) for s in live.values()])


def _runs(x: Tensor, runs: list[tuple[int, int, int]]) -> Index:
    spans = [(row * x.shape[-3] + start, length) for row, start, length in runs]
    if all(start + length == after for (start, length), (after, _) in pairwise(spans)):
        return slice(spans[0][0], sum(spans[-1]))
    run, place = spread(length for _, length in spans)
    return upload(torch.tensor([start for start, _ in spans], device="cpu")[run] + place, x.device)


def flat(x: Tensor) -> Tensor:
    return x.flatten(0, -3)


def packed_keys(batch: Batch) -> tuple[Tensor, Tensor]:
    """The live keys and values end to end, (token, head, d) in q's dtype. A view if they are stored that way."""
    request, live = batch
    plain = request.layout.block_table is None and request.storage.k_scale is None and request.storage.v_scale is None
    if plain and (not is_cached(request) or (request.k.is_contiguous() and request.v.is_contiguous())):
        index = key_index(request, live)
        return flat(request.k)[index], flat(request.v)[index]
    # A cache is indexed in place, since flattening a strided one would copy all of it.
    run, place = spread(s.seqlen_k for s in live.values())
    rows, starts = torch.tensor([(s.k_row, s.k_start) for s in live.values()], device="cpu")[run].unbind(1)
    rows, slots = upload(torch.stack([rows, starts + place]), request.k.device).unbind()
    return read_keys(request, key_slots(request, rows, slots), request.q.dtype)


def is_cached(call: AnyCall) -> bool:
    """Whether k and v may hold many more tokens than the call reads."""
    return call.layout.from_cache or any(
        x is not None for x in (call.layout.block_table, call.layout.seqused_k, call.layout.cache_batch_idx)
    )


def read_keys(request: Request, index: tuple[Any, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Copies of k and v at an index into (row or page, slot, head), dequantised."""
    index = index[4 - request.k.dim() :]  # a packed tensor has no row axis
    return read_tokens(request.k, request.storage.k_scale, index, dtype), read_tokens(
        request.v, request.storage.v_scale, index, dtype
    )


def placed(like: Tensor, parts: list[tuple[Index, Tensor]], fill: float = 0.0) -> Tensor:
    """One row for each token of `like`: those of the parts where they belong, and `fill` in the rest."""
    tokens, (index, rows) = like.shape[:-2].numel(), parts[0]
    if isinstance(index, slice) and len(rows) == tokens:
        return rows
    whole = rows.new_full((tokens, *rows.shape[1:]), fill)
    for index, rows in parts:
        whole[index] = rows
    return whole


class Rows(NamedTuple):
    """The result of a forward pass, flat."""

    out: Tensor  # (token, head, d)
    lse: Tensor | None  # (token, head)
    seed: Tensor | None = None


class Saved(NamedTuple):
    """What a backward pass starts from, flat."""

    out: Tensor
    lse: Tensor
    dout: Tensor

    def without(self, empty: Tensor) -> "Saved":
        """Give the rows marked in `empty` (..., head) no weight on any key, whatever mask the operator gets."""
        out, dout = (x.masked_fill(empty[..., None], 0) for x in (self.out, self.dout))
        return Saved(out, self.lse.masked_fill(empty, 1e30), dout)


def joined(request: Request, parts: list[tuple[Index, Rows]]) -> Rows:
    out = placed(request.q, [(index, rows.out) for index, rows in parts])
    lses = [(index, rows.lse) for index, rows in parts if rows.lse is not None]
    return Rows(out, placed(request.q, lses, -torch.inf) if lses else None, parts[0][1].seed)
