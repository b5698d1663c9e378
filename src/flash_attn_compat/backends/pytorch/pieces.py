"""Any layout and mask, cut into dense pieces. A piece meets only the keys that it can see, so memory stays linear."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import sub
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.attention.backend import Kernel
from ...core.attention.masking import visible_keys
from ...core.attention.request import AnyCall, Facts, Gradients, Request, Result
from ...core.attention.sequences import Sequence, key_slots, sequences
from .operands import Operands, sum_heads
from .operators import Inputs, Operator
from .packing import MAX_BATCH, is_dense

_MAX_SCORES = 2**25  # that one piece may hold in memory, as a bias or inside an operator that is not fused
_FEWEST_QUERIES, _MOST_QUERIES = 128, 1024  # in a piece with a bias; it is about as long as the window is wide


class Span(NamedTuple):
    """Sequences of equal lengths in consecutive rows, which go to the operator as one batch."""

    number: int  # of the first sequence
    size: int
    first: Sequence


class Piece(NamedTuple):
    q_index: tuple[slice, slice]  # into (row, token)
    k_index: tuple[Any, Any]
    bias: Tensor | None
    causal: bool


@dataclass(frozen=True)
class Pieces(Kernel):
    operator: Operator
    operands: Operands
    has_lse: bool = True  # without one, nothing says that the operator is fused

    def forward(self, request: Request) -> Result:
        rows, tokens = _rows(request.q).shape[:2]
        out = lse = None
        for piece in self._pieces(request):
            part, part_lse = self.operator.forward(*self._arguments(request, piece))
            if part.shape[:2] == (rows, tokens):
                out, lse = part, part_lse if self.operands.keeps_lse else None
                break
            if out is None:
                out, lse = self._blank(request)
            out[piece.q_index] = part
            if lse is not None:
                lse.transpose(1, 2)[piece.q_index] = part_lse.transpose(1, 2)
        if out is None:
            out, lse = self._blank(request)
        if request.q.dim() == 3:
            out, lse = out[0], lse if lse is None else lse[0]
        return self.operands.result(request, out, lse if lse is None else lse.contiguous())

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        out, dout, lse = _rows(out), _rows(dout), _rows(lse.transpose(-1, -2).unsqueeze(-1))
        dq, dk, dv = (
            x.new_zeros(*_rows(x).shape[:-1], self.operands.width, dtype=request.compute_dtype) for x in request[:3]
        )
        for piece in self._pieces(request):
            part, part_dout = (self.operands.fit(x[piece.q_index]) for x in (out, dout))
            part_lse = lse[piece.q_index].squeeze(-1).transpose(1, 2)
            grads = self.operator.backward(*self._arguments(request, piece), part, part_lse, part_dout)
            dq[piece.q_index] = grads[0]
            dk[piece.k_index] += sum_heads(grads[1], request.heads_k)
            dv[piece.k_index] += sum_heads(grads[2], request.heads_k)
        return self.operands.gradients(request, dq, dk, dv)

    def _blank(self, request: Request) -> tuple[Tensor, Tensor | None]:
        rows, tokens, heads, _ = _rows(request.q).shape
        out = request.q.new_zeros(rows, tokens, heads, self.operands.width, dtype=self.operands.dtype)
        if not self.operands.keeps_lse:
            return out, None
        return out, out.new_full((rows, heads, tokens), -torch.inf, dtype=request.compute_dtype)

    def _arguments(self, request: Request, piece: Piece) -> tuple[Inputs, Tensor | None, bool, float]:
        q, k, v = _rows(request.q)[piece.q_index], _rows(request.k)[piece.k_index], _rows(request.v)[piece.k_index]
        return self.operands.inputs(q, k, v), piece.bias, piece.causal, self.operands.scale

    def _pieces(self, request: Request) -> Iterator[Piece]:
        for span in _spans(request):
            q_row, q_start, seqlen_q, k_row, k_start, seqlen_k = span.first
            offset = seqlen_k - seqlen_q
            right = 0 if request.attention_chunk else request.window_right
            blind = 0 if right < 0 else max(0, -offset - right)  # the first queries may see no key
            if blind >= seqlen_q or not seqlen_k:
                continue
            for start, stop, low, high, causal in self._cuts(request, span, blind):
                bias = None
                if causal is None:
                    bias = self._bias(request, span, range(start + offset, stop + offset), range(low, high))
                k_index: Any = slice(k_row, k_row + span.size), slice(k_start + low, k_start + high)
                if request.block_table is not None:
                    slots = torch.arange(k_start + low, k_start + high, device=request.q.device)
                    k_index = key_slots(request, k_row, slots[None])
                q_index = slice(q_row, q_row + span.size), slice(q_start + start, q_start + stop)
                yield Piece(q_index, k_index, bias, bool(causal))

    def _cuts(self, request: Request, span: Span, blind: int) -> Iterator[tuple[int, int, int, int, bool | None]]:
        """Each piece's range of queries, its range of keys, and its `_own_mask`. The first `blind` queries get none."""
        seqlen_q, seqlen_k = span.first.seqlen_q, span.first.seqlen_k
        if self.has_lse and (causal := _one_mask(request, seqlen_q - blind, seqlen_k)) is not None:
            yield blind, seqlen_q, 0, seqlen_k, causal
            return
        diagonals = torch.arange(seqlen_k - seqlen_q, seqlen_k, device="cpu")
        first, end = (x.tolist() for x in visible_keys(request, diagonals, seqlen_k))
        step = self._step(request, span, first[blind:], end[blind:])
        for start in range(blind, seqlen_q, step):
            stop = min(start + step, seqlen_q)
            yield start, stop, first[start], end[stop - 1], _own_mask(request, first[start:stop], end[start:stop])

    def _step(self, request: Request, span: Span, first: list[int], end: list[int]) -> int:
        """The queries in one piece."""
        needs_bias = _own_mask(request, first, end) is None
        if self.has_lse and not needs_bias:
            return len(first)
        widest = max(map(sub, end, first))
        queries = min(max(widest // 2, _FEWEST_QUERIES), _MOST_QUERIES) if needs_bias else len(first)
        planes = 1 if self.has_lse and request.alibi_slopes is None else span.size * request.heads
        return max(1, min(queries, _MAX_SCORES // (planes * min(widest + queries, span.first.seqlen_k))))

    def _bias(self, request: Request, span: Span, diagonals: range, keys: range) -> Tensor:
        device = request.q.device
        diagonal = torch.arange(diagonals.start, diagonals.stop, device=device)[:, None]
        # Spare columns keep the rows aligned.
        key = torch.arange(keys.start, keys.stop + -len(keys) % self.operands.alignment, device=device)
        first, end = visible_keys(request, diagonal, span.first.seqlen_k)
        bias = torch.zeros((), dtype=self.operands.dtype, device=device)
        if request.alibi_slopes is not None:
            slopes = request.alibi_slopes.expand(request.batch, -1)[span.number : span.number + span.size]
            bias = -slopes.to(bias.dtype)[..., None, None] * (diagonal - key).abs()
        bias = bias.where((key >= first) & (key < end), -torch.inf).contiguous()
        return bias[..., : len(keys)].expand(span.size, request.heads, -1, -1)


@dataclass(frozen=True)
class Whole(Pieces):
    """A dense call that is one piece without a bias, so that its forward pass has nothing to cut."""

    causal: bool = False

    @classmethod
    def or_pieces(cls, facts: Facts, operator: Operator, operands: Operands) -> Pieces:
        one_batch = is_dense(facts) and facts.k.shape[0] == facts.batch <= MAX_BATCH
        causal = _one_mask(facts, facts.seqlen_q, facts.seqlen_k) if one_batch else None
        return Pieces(operator, operands) if causal is None else cls(operator, operands, causal=causal)

    def forward(self, request: Request) -> Result:
        operands = self.operands
        inputs = operands.inputs(request.q, request.k, request.v)
        out, lse = self.operator.forward(inputs, None, self.causal, operands.scale)
        return operands.result(request, out, lse.contiguous() if operands.keeps_lse else None)


def _one_mask(request: AnyCall, seqlen_q: int, seqlen_k: int) -> bool | None:
    """The `is_causal` that serves a whole sequence, where its lengths alone show that there is one."""
    if request.window_left >= 0 or request.attention_chunk or request.alibi_slopes is not None:
        return None
    if request.window_right < 0 or seqlen_q == 1:
        return False
    return True if request.window_right == 0 and seqlen_q == seqlen_k else None


def _own_mask(request: Request, first: list[int], end: list[int]) -> bool | None:
    """The `is_causal` that gives these queries their ranges of keys, or None if that takes a bias."""
    if request.alibi_slopes is not None or first[0] != first[-1]:
        return None
    if end[0] == end[-1]:
        return False
    return True if end[0] == first[0] + 1 else None


def _spans(request: Request) -> list[Span]:
    if is_dense(request):  # nothing to read on the host
        return [
            Span(
                row, min(MAX_BATCH, request.batch - row), Sequence(row, 0, request.q.shape[1], row, 0, request.capacity)
            )
            for row in range(0, request.batch, MAX_BATCH)
        ]
    spans: list[Span] = []
    for number, sequence in enumerate(sequences(request)):
        if spans and request.block_table is None:
            _, size, first = last = spans[-1]
            if size < MAX_BATCH and sequence == first._replace(q_row=first.q_row + size, k_row=first.k_row + size):
                spans[-1] = last._replace(size=size + 1)
                continue
        spans.append(Span(number, 1, sequence))
    return spans


def _rows(x: Tensor) -> Tensor:
    """A packed tensor is a single row."""
    return x if x.dim() == 4 else x[None]
