"""Comparing one call's result with float64 attention on the CPU, row by row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.vanilla import attention as vanilla
from ..core.attention.quantization import unpacked_shape
from ..core.attention.request import Request, Result
from ..core.attention.sequences import sequences

# The error allowed, as a share of the size of the values. For the 16-bit types it is eight roundings.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}
_SCORE_ROUNDINGS = 16  # a score's error grows with its size, and passes into the weights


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
    return type(fields)(*(x.detach().to(device) if isinstance(x, Tensor) else x for x in fields))


def without_spare_pages(request: Request) -> Request:
    """The same call with only the pages that its table names. A server's cache is too large to copy or save."""
    if request.block_table is None or not request.block_table.numel() or not len(request.k):
        return request
    pages, table = request.block_table.clamp(0, len(request.k) - 1).unique(return_inverse=True)
    fields: dict[str, Any] = {"block_table": table.to(request.block_table.dtype)}
    for name in "k", "v":
        stored, scale = getattr(request, name), getattr(request, f"{name}_scale")
        as_integer = stored.view(torch.int8) if stored.itemsize == 1 else stored  # few devices can index fp8
        fields[name] = as_integer[pages].view(stored.dtype)
        if scale is not None and scale.dim() == len(unpacked_shape(stored)) and len(scale) > 1:
            fields[f"{name}_scale"] = scale[pages]
    return request._replace(**fields)


def reference(request: Request) -> Result:
    """For a request on the CPU."""
    with torch.no_grad():
        return vanilla.forward(request._replace(q=request.q.double()))


def first_mismatch(request: Request, got: Result, want: Result, tolerance: float | None = None) -> Mismatch | None:
    """All three are on the CPU. Rows are searched by sequence, then token, then head."""
    assert want.lse is not None
    if not want.out.numel():
        return None
    want_lse = want.lse.transpose(-1, -2)
    # Vendors decode a quantised key to the dtype of q, which rounds its scores.
    score_dtype = request.compute_dtype if request.k_scale is None else request.q.dtype
    score_error = torch.finfo(score_dtype).eps * (_SCORE_ROUNDINGS if score_dtype.itemsize > 2 else 0.5)
    share = TOLERANCE[request.q.dtype] if tolerance is None else tolerance
    share_by_row = share + score_error * want_lse.nan_to_num(0, 0, 0).abs()

    # A row's values may cancel by chance, so the average row of its head sets a floor.
    size = want.out.nan_to_num(0, 0, 0).abs().amax(-1)
    floor = size.flatten(0, -2).sum(0) / (size > 0).flatten(0, -2).sum(0).clamp(min=1)
    limits = torch.finfo(request.q.dtype)
    allowed = share_by_row * size.maximum(floor) + limits.smallest_normal * limits.eps
    error = (got.out.double() - want.out).abs().amax(-1)
    not_finite = ~got.out.isfinite().all(-1)
    # A backend that draws its own dropout has another mask than the reference.
    wrong_out = not_finite if got.seed is not None else not_finite | ~(error <= allowed)
    wrong = wrong_out
    if got.lse is not None and (request.needs_lse or request.needs_grad):
        got_lse = got.lse.transpose(-1, -2)
        wrong = wrong | ~((got_lse == want_lse) | ((got_lse - want_lse).abs() <= share_by_row))
    if not wrong.any():
        return None

    index = tuple(int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
    if not_finite[index]:
        problem = f"the output holds {'NaN' if got.out[index].isnan().any() else 'infinity'}"
        finite = want.out[index].isfinite().all()
        problem += (
            "; the reference is finite" if finite else "; the reference is not finite either, so look at the inputs"
        )
    elif wrong_out[index] and not error[index].isfinite():
        problem = "the output is finite and the reference is not, so the backend hides NaN or infinity in the inputs"
    elif wrong_out[index]:
        problem = f"the output is off by {error[index]:.3g}, and {allowed[index]:.3g} is allowed"
    else:
        problem = f"the LSE is {got_lse[index]:.6g}, and the reference's is {want_lse[index]:.6g}"
    q_row, token, head = (0, *index)[-3:]
    for number, sequence in enumerate(sequences(request)):
        if sequence.q_row == q_row and 0 <= token - sequence.q_start < sequence.seqlen_q:
            return Mismatch(number, head, token - sequence.q_start, problem, int(wrong.sum()))
    return Mismatch(None, head, token, problem, int(wrong.sum()))
