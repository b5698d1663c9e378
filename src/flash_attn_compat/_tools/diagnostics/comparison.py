"""Comparing one call's result with the reference's, in float64 on the CPU, row by row."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backends.vanilla import append as vanilla_append
from ..._backends.vanilla import attention as vanilla
from ..._backends.vanilla import delta_rule as vanilla_delta_rule
from ..._core.attention.quantization import QUANTIZED, indexable, own_scales, scales_at
from ..._core.attention.request import Request, Result
from ..._core.attention.sequences import read_offsets, sequences
from ..._core.delta_rule import request as delta_rule
from ..._core.dispatch.fields import mapped
from ..._core.precision import as_precise_as

# The error allowed, relative to the size of the values. For the 16-bit types it is eight roundings.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}
_SCORE_ROUNDINGS = 16  # a score's error grows with its size, and passes into the weights
_MOST_SHARE = 0.04  # however large the scores are
DELTA_RULE_TOLERANCE = 2**-7  # accelerators' kernels round the state and their fp32 products to about ten bits


class Mismatch(NamedTuple):
    sequence: int | None  # None for padding
    head: int
    row: int  # within the sequence; for padding, along the token axis of q
    problem: str
    rows: int  # how many (token, head) pairs are wrong

    def __str__(self) -> str:
        place = "padding" if self.sequence is None else f"sequence {self.sequence}"
        return f"{place}, head {self.head}, row {self.row}: {self.problem} (rows affected: {self.rows})"


def moved(fields: Any, device: torch.device | str) -> Any:
    """A named tuple with its tensors detached and on the device."""
    return mapped(fields, lambda _, x: x.detach().to(device))


def without_spare_pages(request: Request) -> Request:
    """The same call with only the pages that its table names. A server's cache is too large to copy or save."""
    if request.layout.block_table is None or not request.layout.block_table.numel() or not len(request.k):
        return request
    pages, table = request.layout.block_table.clamp(0, len(request.k) - 1).unique(return_inverse=True)
    fields: dict[str, Any] = {"block_table": table.to(request.layout.block_table.dtype)}
    for name in "k", "v":
        stored, scale = getattr(request, name), getattr(request.storage, f"{name}_scale")
        fields[name] = indexable(stored)[pages].view(stored.dtype)
        if scale is not None and scale.dim() == stored.dim() and len(scale) > 1:
            fields[f"{name}_scale"] = scale[pages]
    return request._replace(**fields)


def check_indices(request: Any) -> None:
    """A fused kernel would follow a bad index out of its tensor."""
    if isinstance(request, Request):
        sequences(request)
    elif request.cu_seqlens is not None:
        read_offsets("cu_seqlens", request.cu_seqlens, request.seqlen)


def reference(request: Any) -> Any:
    """For a request of either operator, on the CPU."""
    with torch.no_grad():
        if isinstance(request, Request):
            return vanilla.forward(request._replace(q=request.q.double()))
        return vanilla_delta_rule.forward(request._replace(q=request.q.double(), v=request.v.double()))


def first_mismatch(request: Any, got: Any, want: Any, tolerance: float | None = None) -> Mismatch | None:
    """All three are on the CPU. Rows are searched by sequence, then token, then head."""
    if not want.out.numel():
        return None
    share = TOLERANCE[as_precise_as(request.q.dtype)]
    if isinstance(request, Request):
        return _in_attention(request, got, want, share if tolerance is None else tolerance)
    share = max(share, DELTA_RULE_TOLERANCE) if tolerance is None else tolerance
    return _in_delta_rule(request, got, want, share)


def first_saturated(request: Request) -> Mismatch | None:
    """For an append: a new token that a fixed scale would clip noticeably, before any is written."""
    _, *tokens, slots, _ = vanilla_append.prepare(request)
    for name, x, cache, scale in zip("kv", tokens, request[1:3], request.storage[:2], strict=True):
        if scale is None or own_scales(cache, scale) is not None or not x.numel():
            continue
        top = QUANTIZED[cache.dtype].highest
        limit = scales_at(scale, cache, slots).float().abs() * top
        excess = (x.float().abs() / limit).nan_to_num().amax(-1).cpu()
        if (wrong := excess > 1 + 1 / min(top, 16)).any():
            problem = (
                f"the new {name} is {excess[_first(wrong)]:.3g} times the most that {name}_scale can hold, and would "
                'saturate; calibrate it on larger values, or use scales for each "token"'
            )
            offsets = request.new.cu_seqlens_k_new
            bounds = [] if offsets is None else (offsets - offsets[0]).tolist()
            spans = [(0, start, end - start) for start, end in pairwise(bounds)]
            return _located(wrong, problem, spans or [(row, 0, x.shape[1]) for row in range(len(x))])
    return None


class _Rows:
    """A tensor of (..., head, channel) beside the reference's. `share` is a row's relative tolerance."""

    def __init__(self, name: str, got: Tensor, want: Tensor, share: Tensor | float) -> None:
        self.name, self.got, self.want = name, got, want
        # A row's values may cancel by chance, so the average row of its head sets a floor.
        size = want.nan_to_num(0, 0, 0).abs().amax(-1)
        floor = size.flatten(0, -2).sum(0) / (size > 0).flatten(0, -2).sum(0).clamp(min=1)
        limits = torch.finfo(got.dtype)
        self.allowed = share * size.maximum(floor) + limits.smallest_normal * limits.eps
        self.error = (got.double() - want).abs().amax(-1)
        self.not_finite = ~got.isfinite().all(-1)
        self.wrong = self.not_finite | ~(self.error <= self.allowed)

    def problem(self, index: tuple[int, ...]) -> str:
        if self.not_finite[index]:
            finite = self.want[index].isfinite().all()
            cause = "the reference is finite" if finite else "the reference is not finite either, so look at the inputs"
            return f"{self.name} holds {'NaN' if self.got[index].isnan().any() else 'infinity'}; {cause}"
        if not self.error[index].isfinite():
            return f"{self.name} is finite and the reference is not, so the backend hides NaN or infinity in the inputs"
        return f"{self.name} is off by {self.error[index]:.3g}, and {self.allowed[index]:.3g} is allowed"


def _in_attention(request: Request, got: Result, want: Result, share: float) -> Mismatch | None:
    assert want.lse is not None
    want_lse = want.lse.transpose(-1, -2)
    # Vendors decode a quantised key to the dtype of q, which rounds its scores.
    score_dtype = request.compute_dtype if request.storage.k_scale is None else request.q.dtype
    score_error = torch.finfo(score_dtype).eps * (_SCORE_ROUNDINGS if score_dtype.itemsize > 2 else 0.5)
    share_by_row = share + score_error * want_lse.nan_to_num(0, 0, 0).abs()

    rows = _Rows("the output", got.out, want.out, share_by_row.clamp(max=max(share, _MOST_SHARE)))
    # A backend that draws its own dropout has another mask than the reference.
    wrong = wrong_out = rows.wrong if got.seed is None else rows.not_finite
    if got.lse is not None and (request.options.needs_lse or request.options.needs_grad):
        got_lse = got.lse.transpose(-1, -2)
        wrong = wrong | ~((got_lse == want_lse) | ((got_lse - want_lse).abs() <= share_by_row))
    if not wrong.any():
        return None
    index = _first(wrong)
    if wrong_out[index]:
        problem = rows.problem(index)
    else:
        problem = f"the LSE is {got_lse[index]:.6g}, and the reference's is {want_lse[index]:.6g}"
    return _located(wrong, problem, [sequence[:3] for sequence in sequences(request)])


def _in_delta_rule(
    request: delta_rule.Request, got: delta_rule.Result, want: delta_rule.Result, share: float
) -> Mismatch | None:
    rows = _Rows("the output", got.out, want.out, share)
    if rows.wrong.any():
        spans = [(row, 0, request.seqlen) for row in range(request.sequences)]
        if request.cu_seqlens is not None:
            spans = [(0, start, end - start) for start, end in pairwise(request.cu_seqlens.tolist())]
        return _located(rows.wrong, rows.problem(_first(rows.wrong)), spans)
    if got.final_state is None or want.final_state is None or not request.output_final_state:
        return None
    rows = _Rows("the final state", got.final_state.transpose(1, 2), want.final_state.transpose(1, 2), share)
    if not rows.wrong.any():
        return None
    sequence, row, head = index = _first(rows.wrong)
    return Mismatch(sequence, head, row, rows.problem(index), int(rows.wrong.sum()))


def _first(wrong: Tensor) -> tuple[int, ...]:
    return tuple(int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))


def _located(wrong: Tensor, problem: str, spans: list[tuple[int, int, int]]) -> Mismatch:
    """`spans` gives each sequence's row, first token and length."""
    row, token, head = (0, *_first(wrong))[-3:]
    for number, (own_row, start, length) in enumerate(spans):
        if own_row == row and 0 <= token - start < length:
            return Mismatch(number, head, token - start, problem, int(wrong.sum()))
    return Mismatch(None, head, token, problem, int(wrong.sum()))
