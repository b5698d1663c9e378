"""The tokens that a call appends to a KV cache, and their checks."""

from operator import sub
from typing import Any, NamedTuple

from torch import Tensor

from ..checks import FLOATS, INDICES, check_device, check_dtype, check_shape
from ..dispatch.fields import tensor_fields
from .request import Request
from .sequences import in_range, read_offsets, sequences


class NewTokens(NamedTuple):
    """Both k_new and v_new are tensors, once `attend_with_cache` has admitted them."""

    k_new: Any  # (B, new, Hk, D), or (total_new, Hk, D) with cu_seqlens_k_new
    v_new: Any
    cu_seqlens_k_new: Any | None = None
    rotary_cos: Tensor | None = None  # (positions, rotary_dim / 2)
    rotary_sin: Tensor | None = None
    rotary_seqlens: Tensor | None = None  # (B,) the first new position; by default the first new slot
    rotary_interleaved: bool = True

    def tensors(self) -> dict[str, Any]:
        """The tensor arguments that were given, by field."""
        return {name: getattr(self, name) for name in _TENSOR_FIELDS if getattr(self, name) is not None}


_TENSOR_FIELDS = tensor_fields(NewTokens)


def check_shapes(request: Request, new: NewTokens) -> None:
    """The static checks of the new tokens, for a request that has passed its own."""
    for field, x in new.tensors().items():
        check_device(request.label(field), x, request.q.device)
    tokens: dict[str, int | None] = {"batch": request.batch, "seqlen_new": None}
    if new.cu_seqlens_k_new is not None:
        tokens = {"total_new": None}
        check_dtype("cu_seqlens_k_new", new.cu_seqlens_k_new, INDICES)
        check_shape("cu_seqlens_k_new", new.cu_seqlens_k_new, **{"batch + 1": request.batch + 1})
    check_shape("k", new.k_new, **tokens, heads_k=request.heads_k, head_dim=request.head_dim)
    tokens = dict(zip(tokens, new.k_new.shape, strict=False))
    check_shape("v", new.v_new, **tokens, heads_k=request.heads_k, head_dim=request.head_dim_v)
    check_dtype("k", new.k_new, (request.q.dtype,))
    check_dtype("v", new.v_new, (request.q.dtype,))
    if new.rotary_cos is None and new.rotary_sin is None and new.rotary_seqlens is None:
        return
    if new.rotary_cos is None or new.rotary_sin is None:
        raise ValueError("rotary_cos and rotary_sin are both needed for rotary embedding")
    check_dtype("rotary_cos", new.rotary_cos, FLOATS)
    check_dtype("rotary_sin", new.rotary_sin, FLOATS)
    check_shape("rotary_cos", new.rotary_cos, positions=None, angles=None)
    positions, angles = new.rotary_cos.shape
    check_shape("rotary_sin", new.rotary_sin, positions=positions, angles=angles)
    if 2 * angles > request.head_dim:
        raise ValueError(f"rotary_cos rotates {2 * angles} channels; it must not exceed head_dim, {request.head_dim}")
    if new.rotary_seqlens is not None:
        check_dtype(request.label("rotary_seqlens"), new.rotary_seqlens, INDICES)
        check_shape(request.label("rotary_seqlens"), new.rotary_seqlens, batch=request.batch)


def check_values(request: Request, new: NewTokens) -> None:
    """The checks that read lengths and pages on the host."""
    assert request.seqused_k is not None
    if new.cu_seqlens_k_new is None:
        added = [new.k_new.shape[1]] * request.batch
    else:
        offsets = read_offsets("cu_seqlens_k_new", new.cu_seqlens_k_new, len(new.k_new))
        added = list(map(sub, offsets[1:], offsets))
    found = sequences(request, added)
    if new.rotary_cos is None:
        return
    rows, advance = len(new.rotary_cos), queries_advance(request)
    if new.rotary_seqlens is None:
        firsts = [sequence.k_start + sequence.seqlen_k - count for sequence, count in zip(found, added, strict=True)]
    else:
        limits = [rows] * request.batch
        firsts = in_range(request.label("rotary_seqlens"), new.rotary_seqlens, limits, "the table's length")
    for index, (first, count, sequence) in enumerate(zip(firsts, added, found, strict=True)):
        needed = first + max(count, sequence.seqlen_q if advance else min(sequence.seqlen_q, 1))
        if needed > rows:
            raise ValueError(f"rotary_cos has {rows} positions; sequence {index} needs {needed}")


def lengths_after(request: Request, new: NewTokens) -> Tensor:
    before, offsets = request.seqused_k, new.cu_seqlens_k_new
    assert before is not None
    return before + (new.k_new.shape[1] if offsets is None else offsets.diff().to(before.dtype))


def queries_advance(request: Request) -> bool:
    """Whether each query is rotated to its own position. As upstream, all take the first new one if there is no mask.

    A window that is wider than the cache does not count as a mask.
    """
    sides = request.window_left, request.window_right
    return request.attention_chunk > 0 or any(0 <= side < request.capacity for side in sides)
