"""The gated delta rule in plain einops, for any device. Read this to learn the chunked form.

Token i decays the state, then adds outer(k_i, u_i), where its update u_i = beta_i * (v_i - k_i @ state) depends on all
earlier ones. Within a chunk that is one triangular system for u, and the rest is matrix products. Axes:
b (sequence), h (value head), i and j (token of the chunk), k (key channel) and v (value channel).
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from einops import einsum, rearrange, reduce, repeat
from torch import Tensor

from ..._core.attention.sequences import read_offsets
from ..._core.checks import FLOATS
from ..._core.delta_rule.backend import FEATURES, Backend
from ..._core.delta_rule.request import L2NORM_EPSILON, Gradients, Request, Result

_CHUNK = 64


class Chunk(NamedTuple):
    q: Tensor  # (b, h, i, k) normalised and scaled
    k: Tensor
    beta: Tensor  # (b, h, i, 1)
    decay: Tensor  # (b, h, i, j) from token j to token i; 0 for j > i
    from_start: Tensor  # (b, h, i, 1) the decay of the incoming state, up to token i
    to_end: Tensor  # (b, h, j, 1) the decay from token j to the chunk's end
    overlap: Tensor  # (b, h, i, j) how much of update j is read by key i; 0 for j >= i
    scores: Tensor  # (b, h, i, j) the same for query i
    residual: Tensor  # (b, h, i, v) v minus what the keys read from the incoming state
    updates: Tensor  # (b, h, i, v)


def forward(request: Request) -> Result:
    out = request.v.new_zeros(request.v.shape)
    states = _initial_states(request)
    for rows, spans in _sequences(request):
        state = states[rows].clone()
        for span in spans:
            chunk = _solve(request, span, state)
            carried = chunk.from_start * einsum(chunk.q, state, "b h i k, b h k v -> b h i v")
            # A score of zero would let a later token's NaN through, so NaN is left out, and added from its token on.
            own = einsum(chunk.scores, chunk.updates.nan_to_num(0, 0, 0), "b h i j, b h j v -> b h i v")
            _scatter(out, span, carried + own + (0 * chunk.updates).cumsum(2))
            state = _advance(chunk, state)
        states[rows] = state
    return Result(out, states)


def backward(request: Request, dout: Tensor, dfinal_state: Tensor | None) -> Gradients:
    """Runs forward again, keeping one state for each chunk, then goes back through the chunks."""
    inputs = request.q, request.k, request.v, request.g, request.beta
    dq, dk, dv, dg, dbeta = (x.new_zeros(x.shape) for x in inputs)
    initial = _initial_states(request)
    dstates = torch.zeros_like(initial) if dfinal_state is None else dfinal_state.clone()
    for rows, spans in _sequences(request):
        states = [initial[rows]]
        for span in spans[:-1]:
            states.append(_advance(_solve(request, span, states[-1]), states[-1]))
        for span in reversed(spans):
            state = states.pop()
            grads = _chunk_backward(_solve(request, span, state), state, _gather(request, span, dout), dstates[rows])
            _scatter(dq, span, _unit_backward(request, span, request.q, grads.dq * request.scale))
            _scatter(dk, span, _unit_backward(request, span, request.k, grads.dk))
            _scatter(dv, span, grads.dv)
            _scatter(dg[..., None], span, grads.dg)
            _scatter(dbeta[..., None], span, grads.dbeta)
            dstates[rows] = grads.dinitial_state  # type: ignore[assignment]
    return Gradients(dq, dk, dv, dg, dbeta, dstates)


def _solve(request: Request, span: slice, state: Tensor) -> Chunk:
    q, k = _unit(request, span, request.q) * request.scale, _unit(request, span, request.k)
    v, g, beta = (_gather(request, span, x) for x in (request.v, request.g[..., None], request.beta[..., None]))
    # Each pair gets its own sum of g. A difference of running sums would cancel under strong decay.
    decay = g.expand(-1, -1, -1, g.shape[2]).tril(-1).cumsum(2).exp().tril()
    from_start, to_end = g.cumsum(2).exp(), decay[:, :, -1, :, None]
    overlap = (einsum(k, k, "b h i k, b h j k -> b h i j") * decay).tril(-1)
    scores = (einsum(q, k, "b h i k, b h j k -> b h i j") * decay).tril()
    residual = v - from_start * einsum(k, state, "b h i k, b h k v -> b h i v")
    updates = torch.linalg.solve_triangular(beta * overlap, beta * residual, upper=False, unitriangular=True)
    return Chunk(q, k, beta, decay, from_start, to_end, overlap, scores, residual, updates)


def _advance(chunk: Chunk, state: Tensor) -> Tensor:
    written = einsum(chunk.k * chunk.to_end, chunk.updates, "b h j k, b h j v -> b h k v")
    return chunk.from_start[:, :, -1:] * state + written


def _chunk_backward(chunk: Chunk, state: Tensor, dout: Tensor, dnext: Tensor) -> Gradients:
    """Each step of the forward pass, transposed. `dnext` is the gradient of the state that leaves the chunk."""
    q, k, beta, decay, from_start, to_end, overlap, scores, residual, updates = chunk
    dupdates = scores.mT @ dout + (k * to_end) @ dnext
    dright = torch.linalg.solve_triangular((beta * overlap).mT, dupdates, upper=True, unitriangular=True)
    dresidual = beta * dright
    dscores, doverlap = dout @ updates.mT, (-dresidual @ updates.mT).tril(-1)
    dbeta = _dot(dright, residual - overlap @ updates)
    dstate = from_start[:, :, -1:] * dnext + (from_start * q).mT @ dout - (from_start * k).mT @ dresidual

    dq_read, dk_read = from_start * (dout @ state.mT), -from_start * (dresidual @ state.mT)
    dk_written = to_end * (updates @ dnext.mT)
    dqk, dkk = dscores * decay, doverlap * decay
    dq, dk = dq_read + dqk @ k, dk_read + dk_written + dqk.mT @ q + (dkk + dkk.mT) @ k

    # The gradient with respect to the logarithm of each decay.
    # Column 0 is the incoming state, and column j + 1 is token j.
    dlog = torch.cat([_dot(dq_read, q) + _dot(dk_read, k), dscores * scores + doverlap * overlap], dim=-1)
    dcarried = from_start[:, :, -1] * reduce(state * dnext, "b h k v -> b h 1", "sum")
    dlog[:, :, -1] += torch.cat([dcarried, _dot(dk_written, k)[..., 0]], dim=-1)
    dg = reduce(dlog[..., :-1].cumsum(-1).tril(), "b h i j -> b h j 1", "sum")  # every decay that spans token j
    return Gradients(dq, dk, dresidual, dg, dbeta, dstate)


def _sequences(request: Request) -> Iterator[tuple[slice, list[slice]]]:
    """Rows of the state, and the tokens of each of their chunks. A dense batch moves as one."""
    cu_seqlens = request.cu_seqlens
    offsets = [0, request.seqlen] if cu_seqlens is None else read_offsets("cu_seqlens", cu_seqlens, request.seqlen)
    for index, (start, stop) in enumerate(pairwise(offsets)):
        rows = slice(None) if cu_seqlens is None else slice(index, index + 1)
        yield rows, [slice(first, min(first + _CHUNK, stop)) for first in range(start, stop, _CHUNK)]


def _initial_states(request: Request) -> Tensor:
    states = request.q.new_zeros(request.state_shape, dtype=request.compute_dtype)
    return states if request.initial_state is None else states.copy_(request.initial_state)


def _unit(request: Request, span: slice, x: Tensor) -> Tensor:
    """q or k of a chunk, for each value head."""
    x = _gather(request, span, x)
    x = x * (_dot(x, x) + L2NORM_EPSILON).rsqrt() if request.l2norm else x
    return repeat(x, "b kh i k -> b (kh group) i k", group=request.heads // request.heads_k)


def _unit_backward(request: Request, span: slice, x: Tensor, dunit: Tensor) -> Tensor:
    dunit = reduce(dunit, "b (kh group) i k -> b kh i k", "sum", kh=request.heads_k)
    if not request.l2norm:
        return dunit
    x = _gather(request, span, x)
    inverse = (_dot(x, x) + L2NORM_EPSILON).rsqrt()
    return inverse * (dunit - x * inverse * _dot(dunit, x * inverse))


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return reduce(x * y, "b h i d -> b h i 1", "sum")


def _gather(request: Request, span: slice, x: Tensor) -> Tensor:
    return rearrange(x[:, span], "b i h d -> b h i d").to(request.compute_dtype)


def _scatter(x: Tensor, span: slice, rows: Tensor) -> None:
    x[:, span] = rearrange(rows, "b h i d -> b i h d")


class Vanilla(Backend):
    name = "vanilla"
    devices = None
    dtypes = FLOATS
    features = frozenset(FEATURES)
    has_regimes = False
    verified = "Ran on the CPU against the float64 recurrence. It has not run on an accelerator."
    forward = staticmethod(forward)
    backward = staticmethod(backward)
    traceable = staticmethod(forward)  # autograd can differentiate it to any order


BACKEND = Vanilla()
