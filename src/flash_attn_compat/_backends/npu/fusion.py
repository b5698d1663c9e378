"""Dense and varlen attention on npu_fusion_attention. Any other layout of the keys is gathered into theirs."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..._core.attention.request import Gradients
from ..._core.attention.transfers import host_copy, upload
from ..common.results import reads_lse
from . import operators
from .tokens import (
    Batch,
    Index,
    Live,
    Rows,
    Saved,
    flat,
    integers,
    is_uniform,
    joined,
    key_index,
    packed_keys,
    placed,
    query_index,
    spread,
)

MAX_TOKENS = 10**6  # in one sequence, and in one varlen call
MAX_SEQUENCES = 1024  # in one varlen call
MAX_BATCH = 2 * 10**6  # of one dense call


class _Call(NamedTuple):
    live: Live
    queries: Index
    qkv: list[Tensor]
    layout: str
    options: dict[str, Any]


def forward(batch: Batch) -> Rows:
    request, parts = batch.request, []
    for call in _calls(batch):
        q, k, v = call.qkv
        out, top, total, state = operators.attend(q, k, v, call.layout, request.scores.softmax_scale, call.options)
        lse = None
        if reads_lse(request):
            lse = top + total.log()
            lse = rearrange(lse, "b h s -> (b s) h") if call.layout == "BSND" else lse.flatten()[_row_order(call)]
        seed = integers(state, out.device) if request.scores.dropout_p else None
        parts.append((call.queries, Rows(flat(out), lse, seed)))
    return joined(request, parts)


def backward(batch: Batch, saved: Saved) -> Gradients:
    request, dqs, dks, dvs = batch.request, [], [], []
    for call in _calls(batch):
        q, k, v = call.qkv
        out, lse, dout = (x[call.queries] for x in saved)
        if call.layout == "BSND":
            out, dout = (x.unflatten(0, q.shape[:2]) for x in (out, dout))
            lse = rearrange(lse, "(b s) h -> b h s", b=len(q))
        else:
            lse = lse.new_empty(lse.numel()).index_put_((_row_order(call),), lse).view(lse.shape)
        if request.scores.dropout_p:
            assert request.scores.seed is not None
            seed, offset = host_copy(request.scores.seed).tolist()
            pairs = len(q) * q.shape[1] * k.shape[1]
            if call.layout == "TND":
                pairs = sum(s.seqlen_q * s.seqlen_k for s in call.live.values())
            call.options.update(seed=seed, offset=offset, numels=request.heads * pairs)
        dq, dk, dv = operators.gradients(
            q, k, v, out, lse, dout, call.layout, request.scores.softmax_scale, call.options
        )
        keys = key_index(request, call.live)
        dqs.append((call.queries, flat(dq)))
        dks.append((keys, flat(dk)))
        dvs.append((keys, flat(dv)))
    return Gradients(placed(request.q, dqs), placed(request.k, dks), placed(request.v, dvs))


def _calls(batch: Batch) -> Iterator[_Call]:
    request = batch.request
    for live in _groups(batch.live):
        queries = query_index(request, live)
        q, (k, v) = flat(request.q)[queries], packed_keys(batch._replace(live=live))
        if request.qv is not None:
            q, k = torch.cat([q, flat(request.qv)[queries]], -1), torch.cat([k, v], -1)
        qkv = [q, k, v]
        options: dict[str, Any] = {"keep_prob": 1 - request.scores.dropout_p} if request.scores.dropout_p else {}
        if request.mask.window_left == request.mask.window_right == 0 and not is_uniform(live):
            # CANN's TND backward rejects this window. Each query sees one key, so it can be a sequence of its own.
            yield _Call(live, queries, [x.unsqueeze(1) for x in qkv], "BSND", options)
            continue
        options |= operators.mask_options(request, live)
        if (slopes := request.scores.alibi_slopes) is not None:
            slopes = slopes.expand(request.batch, -1)
            slopes = slopes if len(live) == request.batch else slopes[integers(live, q.device)]
            options.update(pse=slopes.float().contiguous(), pse_type=2)
        if is_uniform(live):
            yield _Call(live, queries, [x.unflatten(0, (len(live), -1)) for x in qkv], "BSND", options)
        else:
            options["actual_seq_qlen"] = list(accumulate(s.seqlen_q for s in live.values()))
            options["actual_seq_kvlen"] = list(accumulate(s.seqlen_k for s in live.values()))
            yield _Call(live, queries, qkv, "TND", options)


def _groups(live: Live) -> Iterator[Live]:
    if is_uniform(live) and len(live) <= MAX_BATCH:
        yield live
        return
    group: Live = {}
    queries = keys = 0
    for index, sequence in live.items():
        queries, keys = queries + sequence.seqlen_q, keys + sequence.seqlen_k
        if len(group) == MAX_SEQUENCES or max(queries, keys) > MAX_TOKENS:
            yield group
            group, queries, keys = {}, sequence.seqlen_q, sequence.seqlen_k
        group[index] = sequence
    yield group


def _row_order(call: _Call) -> Tensor:
    """(token, head): where a row's statistics lie. They claim that shape, but are one (head, token) block a sequence.

    softmax_layout="TND" would undo this, but needs CANN 8.3, and _v2 ignores it on the 910B and A3.
    """
    q, lengths = call.qkv[0], [s.seqlen_q for s in call.live.values()]
    run, place = spread(lengths)
    first = (torch.arange(len(q), device="cpu") - place) * q.shape[1] + place
    first, stride = upload(torch.stack([first, torch.tensor(lengths, device="cpu")[run]]), q.device)[..., None]
    return first + stride * torch.arange(q.shape[1], device=q.device)
