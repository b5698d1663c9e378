"""Checks of the tokens that a call appends to a KV cache, and the lengths that follow from them."""

from torch import Tensor

from ..checks import FLOATS, INDICES, check_dtype, check_shape
from .request import AnyCall, Facts, Request
from .sequences import in_range, lengths_between, sequences


def check(request: Facts) -> None:
    """The static checks, for a call that has passed the others."""
    new = request.new
    if new.cu_seqlens_k_new is not None:
        check_dtype("cu_seqlens_k_new", new.cu_seqlens_k_new, INDICES)
        check_shape("cu_seqlens_k_new", new.cu_seqlens_k_new, **{"batch + 1": request.batch + 1})
    _check_shapes(request)
    check_dtype("k", new.k_new, (request.q.dtype,))
    check_dtype("v", new.v_new, (request.q.dtype,))
    if new.rotary_cos is None and new.rotary_sin is None and new.rotary_seqlens is None:
        return
    if new.rotary_cos is None or new.rotary_sin is None:
        raise ValueError("rotary_cos and rotary_sin are both needed for rotary embedding")
    check_dtype("rotary_cos", new.rotary_cos, FLOATS)
    check_dtype("rotary_sin", new.rotary_sin, FLOATS)
    check_shape("rotary_cos", new.rotary_cos, positions=None, angles=None)
    angles = new.rotary_cos.shape[1]
    if 2 * angles > request.head_dim:
        raise ValueError(f"rotary_cos rotates {2 * angles} channels; it must not exceed head_dim, {request.head_dim}")
    if new.rotary_seqlens is not None:
        check_dtype(request.label("rotary_seqlens"), new.rotary_seqlens, INDICES)
        check_shape(request.label("rotary_seqlens"), new.rotary_seqlens, batch=request.batch)


def check_count(call: AnyCall) -> None:
    if call.new.k_new.shape[-3] != call.new.v_new.shape[-3]:
        _check_shapes(call)


def check_positions(call: AnyCall) -> None:
    cos, sin = call.new.rotary_cos, call.new.rotary_sin
    if cos.shape != sin.shape:
        check_shape("rotary_sin", sin, positions=cos.shape[0], angles=cos.shape[1])


def _check_shapes(call: AnyCall) -> None:
    new = call.new
    tokens = {"batch": call.batch, "seqlen_new": None} if new.cu_seqlens_k_new is None else {"total_new": None}
    check_shape("k", new.k_new, **tokens, heads_k=call.heads_k, head_dim=call.head_dim)
    tokens = dict(zip(tokens, new.k_new.shape, strict=False))
    check_shape("v", new.v_new, **tokens, heads_k=call.heads_k, head_dim=call.head_dim_v)


def check_values(request: Request) -> None:
    """The checks that read lengths and pages on the host."""
    new = request.new
    if new.cu_seqlens_k_new is None:
        added = [new.k_new.shape[1]] * request.batch
    else:
        added = lengths_between("cu_seqlens_k_new", new.cu_seqlens_k_new.tolist(), len(new.k_new))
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


def lengths_after(request: Request) -> Tensor:
    new = request.new
    before, offsets = request.layout.seqused_k, new.cu_seqlens_k_new
    assert before is not None
    return before + (new.k_new.shape[1] if offsets is None else offsets.diff().to(before.dtype))


def queries_advance(request: Request) -> bool:
    """Whether each query is rotated to its own position. As upstream, all take the first new one if there is no mask.

    A window that is wider than the cache does not count as a mask.
    """
    sides = request.mask.window_left, request.mask.window_right
    return request.mask.attention_chunk > 0 or any(0 <= side < request.capacity for side in sides)
