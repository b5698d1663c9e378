"""The gated delta rule as a chain of flash-linear-attention-npu's operators, forward and backward.

The chain gives no gradient through a state. So states, and the borders of packed sequences, become tokens:
- A token whose g is RESET clears the state.
- K tokens with the unit vectors as keys, and a state's rows as values, write that state.
- K tokens with the unit vectors as queries, and a beta of 0, read it.
"""

from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from einops import reduce
from torch import Tensor

from ..._core.attention.transfers import upload
from ..._core.delta_rule.request import L2NORM_EPSILON, AnyCall, Gradients, Request, Result
from ..common.tensors import widened
from .tokens import spread

# The kernels subtract running sums of g, which stronger decay would swamp. In fp32, exp(RESET) is 0.
RESET = -110.0
_CHUNK = 64
_KEY_CHANNELS = 128


class _Layout(NamedTuple):
    """Where things lie along the chain's (row, token) axes, flattened."""

    shape: tuple[int, int]
    tokens: Tensor  # the caller's, without padding
    starts: Tensor  # the first of each sequence that has any
    writes: Tensor  # (N, K) with an initial state, else (N, 0)
    reads: Tensor  # the same for the final state

    def arrange(self, like: Tensor, channels: tuple[int, ...], *parts: tuple[Tensor, Tensor]) -> Tensor:
        """(row, head, token, *channels) in the dtype of `like` (..., head): zeros, and each part at its places."""
        x = like.new_zeros(self.shape[0] * self.shape[1], like.shape[2], *channels)
        for places, values in parts:
            x[places] = (widened(values, *channels) if channels else values).to(x.dtype)
        return x.unflatten(0, self.shape).transpose(1, 2).contiguous()


@cache
def _package() -> Any:
    """The operators, or why they are missing."""
    try:
        return import_module("fla_npu.ops.ascendc")
    except Exception as error:  # it loads CANN through ctypes, and can fail in any way
        return f"flash-linear-attention-npu, which could take it, did not load ({type(error).__name__}: {error})"


def obstacle(facts: AnyCall) -> str | None:
    if facts.head_dim > _KEY_CHANNELS or facts.head_dim_v > 256:
        return f"flash-linear-attention-npu takes at most {_KEY_CHANNELS} key and 256 value channels"
    return _package() if isinstance(_package(), str) else None


def normalised(x: Tensor) -> Tensor:
    return x * _inverse_norm(x)


def forward(request: Request, lengths: list[int]) -> Result:
    layout = _layout(request, lengths)
    q, k, v, g, beta = _inputs(request, layout)
    _, _, h, updates = _states(k, v, g, beta)
    out = _flat(_package().chunk_fwd_o(q, k, updates, h, 1.0, g=g, chunk_size=_CHUNK))[..., : request.head_dim_v]
    final = out[layout.reads].transpose(1, 2).float().contiguous() if request.output_final_state else None
    return Result(_callers(request, layout, out), final)


def backward(request: Request, lengths: list[int], dout: Tensor, dfinal_state: Tensor | None) -> Gradients:
    ops, layout = _package(), _layout(request, lengths)
    q, k, v, g, beta = _inputs(request, layout)
    reads = [] if dfinal_state is None else [(layout.reads, dfinal_state.transpose(1, 2))]
    do = layout.arrange(request.v, v.shape[3:], (layout.tokens, dout.flatten(0, 1)[: len(layout.tokens)]), *reads)

    inverse, w, h, updates = _states(k, v, g, beta)
    du = ops.chunk_bwd_dv_local(q, k, do, g, 1.0, _CHUNK)
    dh, _, du = ops.chunk_gated_delta_rule_bwd_dhu(q, k, w, do, du, 1.0, _CHUNK, g=g)
    dq, dk, dw, dg = ops.chunk_bwd_dqkwg(q, k, updates, g, h, do, dh, du, _CHUNK, scale=1.0)
    dinverse = ops.prepare_wy_repr_bwd_da(k, v, beta, inverse, dw, du, g, chunk_size=_CHUNK)
    dk_more, dv, dbeta, dg_more = ops.prepare_wy_repr_bwd_full(k, v, beta, inverse, dinverse, dw, du, g, _CHUNK)

    dg = _flat((dg + dg_more).unflatten(2, (-1, _CHUNK)).flip(3).cumsum(3).flip(3).flatten(2))
    dg = _callers(request, layout, dg.index_fill(0, layout.starts, 0)).where(request.g >= RESET, 0)
    dv = _flat(dv)[..., : request.head_dim_v]
    return Gradients(
        _key_gradient(request, layout, request.q, dq.float() * request.scale),
        _key_gradient(request, layout, request.k, dk.float() + dk_more),
        _callers(request, layout, dv),
        dg,
        _callers(request, layout, _flat(dbeta)),
        None if request.initial_state is None else dv[layout.writes].transpose(1, 2),
    )


def _states(k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each chunk's inverted triangular system, its keys after that, the state that enters it, and its updates."""
    ops = _package()
    system = ops.chunk_scaled_dot_kkt(k, g, beta, chunk_size=_CHUNK)
    inverse = ops.solve_tri(system.transpose(1, 2).to(k.dtype).contiguous(), layout="bsnd").transpose(1, 2).contiguous()
    w, u = ops.recompute_w_u_fwd(k, v, beta, inverse, _CHUNK, g=g)
    h, updates, _ = ops.chunk_gated_delta_rule_fwd_h(k, w, u, g=g, chunk_size=_CHUNK)
    return inverse, w, h, updates


def _layout(request: Request, lengths: list[int]) -> _Layout:
    before = request.head_dim * (request.initial_state is not None)
    after = request.head_dim * request.output_final_state
    rows, sizes = len(request.q), [before + length + after for length in lengths]
    width = max(1, -(-sum(sizes) // (rows * _CHUNK))) * _CHUNK
    firsts = list(accumulate(sizes, initial=0))[:-1] if rows == 1 else list(range(0, rows * width, width))
    starts, counts = torch.tensor([firsts, lengths], device="cpu")
    run, place = spread(lengths)
    places = (
        starts[run] + before + place,
        starts[counts + before + after > 0],
        starts[:, None] + torch.arange(before, device="cpu"),
        (starts + before + counts)[:, None] + torch.arange(after, device="cpu"),
    )
    return _Layout((rows, width), *(upload(x, request.q.device) for x in places))


def _inputs(request: Request, layout: _Layout) -> tuple[Tensor, ...]:
    """q, scaled, and k, for each value head; v; the running sum of g in each chunk; beta."""
    tokens, writes, reads = layout.tokens, layout.writes, layout.reads
    q, k, v, g, beta = (x.flatten(0, 1)[: len(tokens)] for x in request[:5])
    if request.l2norm:
        q, k = normalised(q), normalised(k)
    q, k = (x.repeat_interleave(request.heads // request.heads_k, 1) for x in (q.float() * request.scale, k))
    unit = torch.eye(request.head_dim, device=q.device)[:, None]
    state = [] if request.initial_state is None else [(writes, request.initial_state.transpose(1, 2))]
    gates = request.g.new_empty(0, 0, request.heads, dtype=torch.float32)
    g = layout.arrange(gates, (), (tokens, g.float().clamp(min=RESET)), (layout.starts, gates.new_full((), RESET)))
    return (
        layout.arrange(request.v, (_KEY_CHANNELS,), (tokens, q), (reads, unit[: reads.shape[1]])),
        layout.arrange(request.v, (_KEY_CHANNELS,), (tokens, k), (writes, unit[: writes.shape[1]])),
        layout.arrange(request.v, (128 if request.head_dim_v <= 128 else 256,), (tokens, v), *state),
        g.unflatten(2, (-1, _CHUNK)).cumsum(3).flatten(2),
        layout.arrange(gates, (), (tokens, beta), (writes, gates.new_ones(()))),
    )


def _key_gradient(request: Request, layout: _Layout, x: Tensor, dunit: Tensor) -> Tensor:
    dx = _flat(dunit)[layout.tokens, :, : request.head_dim]
    dx = reduce(dx, "t (kh group) k -> t kh k", "sum", kh=request.heads_k)
    if request.l2norm:
        x = x.flatten(0, 1)[: len(dx)]
        unit = normalised(x)
        dx = _inverse_norm(x) * (dx - unit * (dx * unit).sum(-1, keepdim=True))
    return padded(request, dx)


def _inverse_norm(x: Tensor) -> Tensor:
    return (x.float().square().sum(-1, keepdim=True) + L2NORM_EPSILON).rsqrt()


def _flat(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _callers(request: Request, layout: _Layout, x: Tensor) -> Tensor:
    return padded(request, x[layout.tokens])


def padded(request: Request, tokens: Tensor) -> Tensor:
    """From the tokens in use to the caller's (B, T, ...), with zeros after them."""
    shape = request.q.shape[:2]
    if padding := shape.numel() - len(tokens):
        tokens = torch.cat([tokens, tokens.new_zeros(padding, *tokens.shape[1:])])
    return tokens.contiguous().unflatten(0, shape)
