"""Attention in plain einops, for any device and every feature. Read this to learn what a call means.

Each sequence is cut into chunks of queries, and a chunk meets only the keys that it can see. Axes:
kv (key head), g (query head within its GQA group), q (query), k (key) and d (channel).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from einops import einsum, rearrange, reduce
from torch import Tensor

from ..._core.attention import dropout
from ..._core.attention.backend import Backend
from ..._core.attention.features import FEATURES
from ..._core.attention.masking import allowed_by_tensors, entries, entry_index, selected_blocks, visible_keys
from ..._core.attention.quantization import read_tokens
from ..._core.attention.request import Facts, Gradients, Request, Result
from ..._core.attention.sequences import Sequence, key_slots, sequences
from ..._core.attention.transfers import on_host
from ..._core.checks import FLOATS
from ..common.matmul import long_matmul
from . import traceable

_CHUNK_QUERIES = 256
_CHUNK_SCORES = 2**24  # fewer queries if the scores of one chunk would outnumber this


class Chunk(NamedTuple):
    sequence: int
    queries: Tensor  # (q,) positions in the sequence
    keys: Tensor  # (k,)
    diagonal: Tensor  # (q,) the key that each query lines up with
    visible: Tensor  # (kv or 1, g or 1, q, k)
    q_index: tuple[Any, ...]  # where the queries lie in the leading axes of q
    k_index: tuple[Any, ...]

    @property
    def positions(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sequence, the queries and the keys, which broadcast to (q, k)."""
        return self.queries.new_full((), self.sequence), self.queries[:, None], self.keys


def forward(request: Request) -> Result:
    out = request.q.new_zeros(request.out_shape)
    lse = request.q.new_full(request.lse_shape, -torch.inf, dtype=request.compute_dtype)
    for chunk in _chunks(request):
        q, k, v = _inputs(request, chunk)
        scores, _ = _scores(request, chunk, q, k, v)
        if request.scores.s_aux is not None:  # a sink is one more key, with no value
            sinks = _per_head(request, request.scores.s_aux).to(scores.dtype)
            scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], dim=-1)
        chunk_lse = scores.logsumexp(-1, keepdim=True)
        weights = _softmax(scores).where(
            ~chunk_lse.isinf() | scores[..., : len(chunk.keys)].isposinf().any(-1, True), 0
        )
        weights = weights[..., : len(chunk.keys)]
        values = _sum_over_keys(chunk, weights * _dropout(request, chunk), v)
        if request.storage.v_descale is not None:
            values = values * rearrange(request.storage.v_descale[chunk.sequence], "kv -> kv 1 1 1")
        _scatter(out, chunk, values)
        _scatter(_tokens_first(lse), chunk, chunk_lse)
    return Result(out, lse)


def backward(request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
    dq = request.q.new_zeros(request.q.shape)
    dk, dv = (x.new_zeros(x.shape, dtype=request.compute_dtype) for x in (request.k, request.v))
    bias = request.scores.attn_bias if request.options.needs_bias_grad else None
    dbias = None if bias is None else bias.new_zeros((1,) * (4 - bias.dim()) + bias.shape, dtype=request.compute_dtype)
    for chunk in _chunks(request):
        q, k, v = _inputs(request, chunk)
        row_out, row_lse, row_dout = (_gather(request, chunk, x) for x in (out, _tokens_first(lse), dout))
        row_dout = row_dout.where(chunk.visible.any(-1, keepdim=True), 0)
        scores, slope = _scores(request, chunk, q, k, v)
        # exp(scores - row_lse), in a form that still adds up to 1 when a large LSE has lost its fraction.
        own_lse = scores.logsumexp(-1, keepdim=True)
        weights = _softmax(scores) * (own_lse - row_lse).clamp(max=0).exp()
        weights = weights.where(chunk.visible & (own_lse != -torch.inf) & (row_lse != -torch.inf), 0)
        keep = _dropout(request, chunk)
        dweights = einsum(row_dout, v, "kv g q d, kv k d -> kv g q k") * keep
        delta = reduce(row_out * row_dout, "kv g q d -> kv g q 1", "sum")
        dscores = (weights * (dweights - delta)).where(chunk.visible, 0)
        if dbias is not None:
            _add_entries(dbias, chunk, dscores)
        dproducts = (dscores * slope).where(chunk.visible, 0)
        _scatter(dq, chunk, _sum_over_keys(chunk, dproducts, k))
        dk[chunk.k_index] += _sum_over_queries(dproducts, q)
        dv[chunk.k_index] += _sum_over_queries(weights * keep, row_dout)
    dbias = None if bias is None or dbias is None else dbias.view(bias.shape).to(bias.dtype)
    return Gradients(dq, dk.to(dq.dtype), dv.to(dq.dtype), dbias)


def fill_dropout_mask(request: Request, mask: Tensor) -> None:
    """Write exp(score - row maximum) into mask (B, H, query, key), with the sign bit set where it was dropped."""
    for chunk in _chunks(request):
        if len(chunk.keys):
            scores, _ = _scores(request, chunk, *_inputs(request, chunk))
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            signed = weights.where(_dropout(request, chunk) > 0, -weights).where(chunk.visible, 0)
            signed = rearrange(signed, "kv g q k -> (kv g) q k").to(mask.dtype)
            mask[chunk.sequence][:, chunk.queries[:, None], chunk.keys] = signed


def _scores(request: Request, chunk: Chunk, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | float]:
    """Scale, softcap, ALiBi, bias, mask. Also returns the derivative of a score by its dot product."""
    scores = einsum(q, k, "kv g q d, kv k d -> kv g q k")
    if request.qv is not None:
        scores = scores + einsum(_gather(request, chunk, request.qv), v, "kv g q d, kv k d -> kv g q k")
    slope: Tensor | float = request.scores.softmax_scale
    if request.storage.qk_descale is not None:
        slope = slope * rearrange(request.storage.qk_descale[chunk.sequence], "kv -> kv 1 1 1").to(scores.dtype)
    scores = scores * slope
    if request.scores.softcap:
        capped = (scores / request.scores.softcap).tanh()
        scores, slope = capped * request.scores.softcap, slope * (1 - capped**2)
    if request.scores.alibi_slopes is not None:
        slopes = request.scores.alibi_slopes.expand(request.batch, -1)[chunk.sequence].to(scores.dtype)
        scores = scores - _per_head(request, slopes) * (chunk.diagonal[:, None] - chunk.keys).abs()
    if (bias := request.scores.attn_bias) is not None:
        scores = scores + _by_group(request, entries(bias, *chunk.positions)).to(scores.dtype)
    return scores.where(chunk.visible, -torch.inf), slope


def _softmax(scores: Tensor) -> Tensor:
    """PyTorch's adds up a long row in sequence, and so loses the small weights after a large one. `sum` does not."""
    weights = scores.softmax(-1)
    return weights / weights.sum(-1, keepdim=True)


def _sum_over_keys(chunk: Chunk, weights: Tensor, x: Tensor) -> Tensor:
    """A weight of zero would still let a NaN through, so a query that sees none takes the sum without them."""

    def product(a: Tensor, b: Tensor) -> Tensor:
        sums = long_matmul(rearrange(a, "kv g q k -> kv (g q) k"), b)
        return rearrange(sums, "kv (g q) d -> kv g q d", g=weights.shape[1])

    if (finite := x.isfinite()).all():
        return product(weights, x)
    sees_one = product(chunk.visible.expand_as(weights).to(x.dtype), (~finite).to(x.dtype)) > 0
    return product(weights, x).where(sees_one, product(weights, x.where(finite, 0)))


def _sum_over_queries(weights: Tensor, x: Tensor) -> Tensor:
    sums = long_matmul(rearrange(weights, "kv g q k -> kv k (g q)"), rearrange(x, "kv g q d -> kv (g q) d"))
    return rearrange(sums, "kv k d -> k kv d")


def _add_entries(dbias: Tensor, chunk: Chunk, dscores: Tensor) -> None:
    """Summing over the axes that the bias broadcasts comes first, so no entry is added to twice at once."""
    _, heads, queries, keys = dbias.shape
    index = entry_index(dbias, *chunk.positions)
    rows, columns = index[2][: 1 if queries == 1 else None], index[3][: 1 if keys == 1 else None]
    if len(chunk.keys):
        dbias[index[0], index[1], rows, columns] += dscores.flatten(0, 1).sum_to_size(heads, len(rows), len(columns))


def _dropout(request: Request, chunk: Chunk) -> Tensor:
    """What each weight is multiplied by."""
    survivor = request.q.new_full((), 1 / (1 - request.scores.dropout_p), dtype=request.compute_dtype)
    if request.scores.seed is None:
        return survivor
    heads = _per_head(request, torch.arange(request.heads, device=request.q.device))
    queries = chunk.queries[:, None]
    return survivor * dropout.kept(
        request.scores.seed, request.scores.dropout_p, chunk.sequence, heads, queries, chunk.keys
    )


def _chunks(request: Request) -> Iterator[Chunk]:
    device = request.q.device
    for index, sequence in enumerate(sequences(on_host(request))):
        step = max(1, min(_CHUNK_QUERIES, _CHUNK_SCORES // (request.heads * sequence.seqlen_k + 1)))
        for start in range(0, sequence.seqlen_q, step):
            stop = min(start + step, sequence.seqlen_q)
            queries = torch.arange(start, stop, device=device)
            diagonal = queries + sequence.seqlen_k - sequence.seqlen_q
            keys, visible = _visible(request, index, sequence, range(start, stop), queries)

            q_index = (sequence.q_row, slice(sequence.q_start + start, sequence.q_start + stop))
            k_index = key_slots(request, sequence.k_row, sequence.k_start + keys)
            # A packed tensor has no row axis.
            q_index, k_index = q_index[4 - request.q.dim() :], k_index[4 - request.k.dim() :]  # type: ignore[assignment]
            yield Chunk(index, queries, keys, diagonal, visible, q_index, k_index)


def _visible(request: Request, index: int, sequence: Sequence, rows: range, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The keys that these queries may see, and which sees which."""
    device, mask, lag = queries.device, request.mask, sequence.seqlen_k - sequence.seqlen_q
    first, end = visible_keys(request, torch.arange(rows.start, rows.stop, device="cpu") + lag, sequence.seqlen_k)
    keys = torch.arange(int(first[0]), int(max(first[0], end[-1])), device=device)
    first, end = first.to(device), end.to(device)
    if (ranges := mask.key_ranges) is not None:
        ranges = (ranges if ranges.dim() == 2 else ranges[index % len(ranges)])[sequence.q_start + queries]
        first, end = first.maximum(ranges[:, 0]), end.minimum(ranges[:, 1])
        keys = keys[(keys >= first.min()) & (keys < end.max())]
    blocks = selected_blocks(request, index, sequence, queries)
    if blocks is not None:
        keys = keys[blocks.flatten(0, 2).any(0)[keys // mask.block_k]]
    query = queries[:, None]
    allowed = allowed_by_tensors(request, queries.new_full((), index), query, keys, query + lag)
    visible = (keys >= first[:, None]) & (keys < end[:, None]) & _by_group(request, allowed)
    return keys, visible if blocks is None else visible & blocks[..., keys // mask.block_k]


def _inputs(request: Request, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v of a chunk. Tokens that take no part are zeroed, because they may hold NaN."""
    q = _gather(request, chunk, request.q).where(chunk.visible.any(-1, keepdim=True), 0)
    seen = chunk.visible.flatten(1, 2).any(1).unsqueeze(-1)
    k = _read(request, chunk, request.k, request.storage.k_scale).where(seen, 0)
    return q, k, _read(request, chunk, request.v, request.storage.v_scale).where(seen, 0)


def _read(request: Request, chunk: Chunk, stored: Tensor, scale: Tensor | None) -> Tensor:
    return rearrange(read_tokens(stored, scale, chunk.k_index, request.compute_dtype), "k kv d -> kv k d")


def _gather(request: Request, chunk: Chunk, x: Tensor) -> Tensor:
    return rearrange(x[chunk.q_index], "q (kv g) d -> kv g q d", kv=request.heads_k).to(request.compute_dtype)


def _scatter(x: Tensor, chunk: Chunk, rows: Tensor) -> None:
    x[chunk.q_index] = rearrange(rows, "kv g q d -> q (kv g) d").to(x.dtype)


def _tokens_first(lse: Tensor) -> Tensor:
    return lse.transpose(-1, -2).unsqueeze(-1)


def _per_head(request: Request, x: Tensor) -> Tensor:
    return rearrange(x, "(kv g) -> kv g 1 1", kv=request.heads_k)


def _by_group(request: Request, x: Tensor) -> Tensor:
    """From (head, q, k), or its last axes alone, to (kv or 1, g or 1, q, k)."""
    x = x[(None,) * (3 - x.dim())]
    return rearrange(x, "(kv g) q k -> kv g q k", kv=min(len(x), request.heads_k))


class Vanilla(Backend):
    name = "vanilla"
    devices = None
    dtypes = FLOATS
    features = frozenset(FEATURES)
    has_regimes = False
    reads_on_host = True
    verified = "Ran on the CPU against a float64 oracle. It has not run on an accelerator."
    forward = staticmethod(forward)
    backward = staticmethod(backward)
    # Only the reference backend implements these.
    fill_dropout_mask = staticmethod(fill_dropout_mask)
    traceable = staticmethod(traceable.attention)

    def would_rather_not(self, facts: Facts) -> list[str]:
        return ["it has no fused kernel"]


BACKEND = Vanilla()
