"""Checks that need shapes, dtypes and options only."""

import math

from ..checks import (
    FLOATS,
    INDICES,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_SEQLEN,
    MAX_SEQUENCES,
    check_dtype,
    check_range,
    check_shape,
)
from ..dispatch.fields import Spec
from ..dispatch.forms import Lengths
from .request import AnyCall


def check(facts: AnyCall) -> None:
    for field, tensor in facts._asdict().items():
        if isinstance(tensor, Spec):
            dtypes = {"k": (facts.q.dtype,), "v": (facts.q.dtype,), "cu_seqlens": INDICES, "cu_seqlens_cpu": INDICES}
            check_dtype(field, tensor, dtypes.get(field, FLOATS))
    check_shape("q", facts.q, batch=None, seqlen=None, heads_k=None, head_dim=None)
    batch, seqlen, heads_k, head_dim = facts.q.shape
    check_shape("k", facts.k, batch=batch, seqlen=seqlen, heads_k=heads_k, head_dim=head_dim)
    check_shape("v", facts.v, batch=batch, seqlen=seqlen, heads=None, head_dim_v=None)
    check_range("the number of heads of v", facts.heads, 1, MAX_HEADS)
    check_range("the head_dim of q", head_dim, 1, MAX_HEAD_DIM)
    check_range("the head_dim of v", facts.head_dim_v, 1, MAX_HEAD_DIM)
    if heads_k == 0 or facts.heads % heads_k:
        raise ValueError(f"q and k have {heads_k} heads; that must divide the {facts.heads} heads of v")
    for field in "g", "beta":
        check_shape(field, getattr(facts, field), batch=batch, seqlen=seqlen, heads=facts.heads)
    if facts.cu_seqlens is not None:
        if len(facts.cu_seqlens.shape) != 1 or facts.sequences < 0:
            raise ValueError(f"cu_seqlens has shape {tuple(facts.cu_seqlens.shape)}; it must be (sequences + 1,)")
        if batch != 1:
            raise ValueError(f"q has a batch of {batch}; with cu_seqlens it must be 1, with the sequences end to end")
    if facts.cu_seqlens_cpu is not None:
        check_shape("cu_seqlens_cpu", facts.cu_seqlens_cpu, **{"sequences + 1": facts.sequences + 1})
    check_range("the number of sequences", facts.sequences, 0, MAX_SEQUENCES)
    if facts.initial_state is not None:
        axes = zip(("sequences", "heads", "head_dim", "head_dim_v"), facts.state_shape, strict=True)
        check_shape("initial_state", facts.initial_state, **dict(axes))
    if not math.isfinite(facts.scale):
        raise ValueError(f"scale is {facts.scale}; it must be finite")


def _check_tokens(call: AnyCall) -> None:
    seqlen = call.seqlen
    check_range("the length of q", seqlen, 0, MAX_SEQLEN)
    if not call.k.shape[1] == call.v.shape[1] == call.g.shape[1] == call.beta.shape[1] == seqlen:
        check(call)


LENGTHS = dict.fromkeys(("q", "k", "v", "g", "beta"), Lengths(slice(1, 2), _check_tokens))
