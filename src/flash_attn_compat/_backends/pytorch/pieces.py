"""Any layout and mask, cut into dense pieces. A piece meets only the keys that it can see, so memory stays linear."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import sub
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.attention.masking import visible_keys
from ..._core.attention.request import Facts, Request
from ..._core.attention.sequences import Sequence, key_slots, sequences
from ..common.layouts import is_dense, normalized
from ..common.results import reads_lse
from ..common.sdpa import is_causal, needs_bias
from .biases import Region, bias_of
from .operands import Inputs, Method, Operands, Outputs, sum_heads
from .operators import Operator, Scores
from .packing import MAX_BATCH
from .products import Products

MAX_SCORES = 2**25  # that one piece may hold in memory, as a bias or inside an operator that is not fused
_FEWEST_QUERIES, _MOST_QUERIES = 128, 1024  # in a piece with a bias; it is about as long as the window is wide


class Span(NamedTuple):
    """Sequences of equal lengths in consecutive rows, which go to the operator as one batch."""

    number: int  # of the first sequence
    size: int
    first: Sequence


class Piece(NamedTuple):
    q_index: tuple[slice, slice]  # into (row, token)
    k_index: tuple[Any, Any]
    scores: Scores
    region: Region
    empty: Tensor | None  # (row, head, query, 1): the rows that see no key, if any may


@dataclass(frozen=True)
class Whole(Method):
    """A call that the operator takes as one piece, without a bias."""

    operator: Operator
    operands: Operands

    @property
    def title(self) -> str:
        return self.operator.title

    @property
    def has_lse(self) -> bool:
        return self.operator.has_lse

    @property
    def takes_groups(self) -> bool:
        return self.operator.takes_groups

    def is_direct(self, facts: Facts) -> bool:
        return self.operands.suit(facts) and (self.takes_groups or facts.heads == facts.heads_k)

    def forward(self, request: Request) -> Outputs:
        return *self.operator.forward(*self._arguments(normalized(request))), None

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Inputs:
        fit = self.operands.fit
        dq, dk, dv = self.operator.backward(*self._arguments(request), fit(out), lse, fit(dout))
        return dq, sum_heads(dk, request.heads_k), sum_heads(dv, request.heads_k)

    def _arguments(self, request: Request) -> tuple[Inputs, Scores]:
        causal = bool(is_causal(request, request.seqlen_q, request.seqlen_k))
        scores = Scores(request.scores.softmax_scale, causal, with_lse=reads_lse(request))
        return self.operands.inputs(request.q, request.k, request.v), scores


@dataclass(frozen=True)
class Pieces(Method):
    operator: Operator
    operands: Operands

    @property
    def title(self) -> str:
        return f"{self.operator.title}, in pieces"

    @property
    def has_lse(self) -> bool:
        return self.operator.has_lse

    def forward(self, request: Request) -> Outputs:
        rows, tokens, heads, _ = _rows(request.q).shape
        out = request.q.new_zeros(rows, tokens, heads, self.operands.width, dtype=self.operands.dtype)
        lse = out.new_full((rows, tokens, heads), -torch.inf, dtype=request.compute_dtype)
        with_lse = self.has_lse and reads_lse(request)
        for piece in self._pieces(request):
            part, part_lse = self.operator.forward(self._inputs(request, piece), piece.scores)
            out[piece.q_index] = _filled(part, piece, 0)
            if with_lse:
                lse[piece.q_index] = _filled(part_lse.transpose(1, 2).unsqueeze(-1), piece, -torch.inf).squeeze(-1)
        lse = lse.view(request.q.shape[:-1]).transpose(-1, -2)
        return out.view(*request.q.shape[:-1], -1), lse if with_lse else None, None

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        out, dout, lse = _rows(out), _rows(dout), _rows(lse.transpose(-1, -2).unsqueeze(-1))
        dq, dk, dv = (
            x.new_zeros(*_rows(x).shape[:-1], self.operands.width, dtype=request.compute_dtype) for x in request[:3]
        )
        operator, bias, dbias = self.operator, request.scores.attn_bias, None
        if request.options.needs_bias_grad and bias is not None:  # the fused operators keep that gradient to themselves
            operator, dbias = Products() if operator.is_fused else operator, dq.new_zeros(bias.shape)
        for piece in self._pieces(request):
            part, part_dout = (self.operands.fit(_filled(x[piece.q_index], piece, 0)) for x in (out, dout))
            part_lse = _filled(lse[piece.q_index], piece, torch.inf).squeeze(-1).transpose(1, 2)
            grads: Any = operator.backward(self._inputs(request, piece), piece.scores, part, part_lse, part_dout)
            dq[piece.q_index] = grads[0]
            dk[piece.k_index] += sum_heads(grads[1], request.heads_k)
            dv[piece.k_index] += sum_heads(grads[2], request.heads_k)
            if dbias is not None:
                own = piece.region.of(dbias)
                own += grads[3].sum_to_size(own.shape)
        return (dq, dk, dv) if dbias is None else (dq, dk, dv, dbias)

    def _inputs(self, request: Request, piece: Piece) -> Inputs:
        q, k, v = _rows(request.q)[piece.q_index], _rows(request.k)[piece.k_index], _rows(request.v)[piece.k_index]
        return self.operands.inputs(q, k, v)

    def _pieces(self, request: Request) -> Iterator[Piece]:
        with_lse, sinks = self.has_lse and reads_lse(request), self._sinks(request)
        for span in _spans(request):
            q_row, q_start, seqlen_q, k_row, k_start, seqlen_k = span.first
            offset = seqlen_k - seqlen_q
            right = 0 if request.mask.attention_chunk else request.mask.window_right
            skip = 0 if right < 0 else max(0, -offset - right)  # the first queries may see no key
            if skip >= seqlen_q or not seqlen_k:
                continue
            for start, stop, low, high, causal in self._cuts(request, span, skip):
                region = Region(slice(span.number, span.number + span.size), slice(start, stop), slice(low, high))
                bias, empty = bias_of(request, region, span.first, self.operands) if causal is None else (None, None)
                k_index: Any = slice(k_row, k_row + span.size), slice(k_start + low, k_start + high)
                if request.layout.block_table is not None:
                    slots = torch.arange(k_start + low, k_start + high, device=request.q.device)
                    k_index = key_slots(request, k_row, slots[None])
                q_index = slice(q_row, q_row + span.size), slice(q_start + start, q_start + stop)
                scores = Scores(request.scores.softmax_scale, bool(causal), bias, with_lse, sinks)
                yield Piece(q_index, k_index, scores, region, empty)

    def _sinks(self, request: Request) -> Tensor | None:
        return request.scores.s_aux if self.operator.takes_sinks else None

    def _holds_scores(self, request: Request) -> bool:
        """Whether a piece has a number in memory for each head, query and key, even without a bias."""
        return not self.operator.is_fused or self._sinks(request) is not None

    def _cuts(self, request: Request, span: Span, skip: int) -> Iterator[tuple[int, int, int, int, bool | None]]:
        """Each piece's range of queries, its range of keys, and its `_own_mask`. The first `skip` queries get none."""
        seqlen_q, seqlen_k = span.first.seqlen_q, span.first.seqlen_k
        if not self._holds_scores(request) and (causal := is_causal(request, seqlen_q - skip, seqlen_k)) is not None:
            yield skip, seqlen_q, 0, seqlen_k, causal
            return
        diagonals = torch.arange(seqlen_k - seqlen_q, seqlen_k, device="cpu")
        first, end = (x.tolist() for x in visible_keys(request, diagonals, seqlen_k))
        step = self._step(request, span, first[skip:], end[skip:])
        for start in range(skip, seqlen_q, step):
            stop = min(start + step, seqlen_q)
            yield start, stop, first[start], end[stop - 1], _own_mask(request, first[start:stop], end[start:stop])

    def _step(self, request: Request, span: Span, first: list[int], end: list[int]) -> int:
        """The queries in one piece."""
        has_bias = _own_mask(request, first, end) is None
        if not self._holds_scores(request) and not has_bias:
            return len(first)
        widest = max(map(sub, end, first))
        queries = min(max(widest // 2, _FEWEST_QUERIES), _MOST_QUERIES) if has_bias else len(first)
        planes = span.size * request.heads if self._holds_scores(request) or needs_bias(request) else 1
        return max(1, min(queries, MAX_SCORES // (planes * min(widest + queries, span.first.seqlen_k))))


def _own_mask(request: Request, first: list[int], end: list[int]) -> bool | None:
    """The `is_causal` that gives these queries their ranges of keys, or None if that takes a bias."""
    if needs_bias(request) or first[0] != first[-1]:
        return None
    if end[0] == end[-1]:
        return False
    return True if end[0] == first[0] + 1 else None


def _spans(request: Request) -> list[Span]:
    if is_dense(request) and not (request.q.is_cpu and request.mask.key_ranges is not None):  # nothing to check
        return [
            Span(
                row, min(MAX_BATCH, request.batch - row), Sequence(row, 0, request.q.shape[1], row, 0, request.capacity)
            )
            for row in range(0, request.batch, MAX_BATCH)
        ]
    spans: list[Span] = []
    for number, sequence in enumerate(sequences(request)):
        if spans and request.layout.block_table is None:
            _, size, first = last = spans[-1]
            if size < MAX_BATCH and sequence == first._replace(q_row=first.q_row + size, k_row=first.k_row + size):
                spans[-1] = last._replace(size=size + 1)
                continue
        spans.append(Span(number, 1, sequence))
    return spans


def _filled(x: Tensor, piece: Piece, value: float) -> Tensor:
    """x is (row, query, head, channel). The value goes where a query sees no key."""
    return x if piece.empty is None else x.masked_fill(piece.empty.transpose(1, 2), value)


def _rows(x: Tensor) -> Tensor:
    """A packed tensor is a single row."""
    return x if x.dim() == 4 else x[None]
