"""Packed queries over a paged cache: npu_fused_infer_attention_score in the TND layout, which needs CANN 8.5.

It serves chunked prefill with no padding and over small pages, decoding with a window, and absorbed MLA decoding.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..._core.attention.indexing import take
from ..._core.attention.request import AnyCall, Request
from ..._core.attention.transfers import upload
from ..common.results import reads_lse
from . import operators, pages
from .tokens import Batch, Live, Rows, flat, joined, longest, query_index
from .vendor import has_operator, stack

_MAX_SEQUENCES = 4096
_MAX_TOKENS = 2**20
_MAX_PAGE_SIZE = 1024
_MAX_GROUP = 64
_LATENT, _ROPE = 512, 64  # MLA's channels
_MAX_MLA_HEADS = 128
_MAX_MLA_QUERIES = 16


def forward(batch: Batch) -> Rows | None:
    """For trimmed sequences. None if they are beyond the operator's limits."""
    if not _takes(batch):
        return None
    request, live = batch
    if (absorbed := _absorbed(request)) is not None:
        return _attend_latent(absorbed, live)
    live = pages.from_page_starts(request, live)
    decodes = longest(live)[0] == 1 and live == batch.live  # with no window to apply, infer.py does so on every CANN
    if decodes or not _takes_heads(request) or not (request.k.is_contiguous() and request.v.is_contiguous()):
        return None
    queries, options = query_index(request, live), pages.table_options(request, live)
    rows = _call(request, live, flat(request.q)[queries], request.k, request.v, options)
    return joined(request, [(queries, rows)])


def takes_tensors(call: AnyCall) -> bool:
    return (
        stack().cann >= (8, 5)
        and 0 < call.page_size <= _MAX_PAGE_SIZE
        and call.page_size % 16 == 0
        and call.k.dtype == call.v.dtype == call.q.dtype
        and pages.is_plain_inference(call)
        and has_operator("npu_fused_infer_attention_score", "query_rope")
    )


def _takes_heads(request: Request) -> bool:
    sizes = {(64, 64), (128, 128)} | ({(256, 256)} if stack().cann >= (9, 0) else set())  # of k and v
    # Releases without `sink`, which came in torch_npu 2.9, may give the output the head size of q.
    if stack().chip != "950" and has_operator("npu_fusion_attention", "sink"):
        sizes.add((192, 128))
    fits_group = request.heads <= _MAX_GROUP * request.heads_k
    return request.qv is None and fits_group and (request.head_dim, request.head_dim_v) in sizes


def _takes(batch: Batch) -> bool:
    request, live = batch
    return (
        pages.fits_pool(request)
        and pages.can_hide_first_keys(batch)
        and pages.pool_covers(request, live)
        and (request.mask.window_right == 0 or longest(live)[0] == 1)  # with no mask, users report wrong prefills
        and len(live) <= _MAX_SEQUENCES
        and sum(s.seqlen_q for s in live.values()) <= _MAX_TOKENS
    )


def _absorbed(request: Request) -> Request | None:
    """An MLA call with the latent channels in qv and v, and the rotated ones in q and k. None for any other call."""
    q, k, v = request[:3]
    if request.heads_k > 1 or request.head_dim_v != _LATENT:
        return None
    if request.qv is not None:
        return request if request.head_dim == _ROPE else None
    if request.head_dim == _LATENT + _ROPE and (k.data_ptr(), k.stride()) == (v.data_ptr(), v.stride()):
        return request._replace(q=q[..., _LATENT:], qv=q[..., :_LATENT], k=k[..., _LATENT:])
    return None


def _attend_latent(request: Request, live: Live) -> Rows | None:
    if (
        request.heads > _MAX_MLA_HEADS
        or longest(live)[0] > _MAX_MLA_QUERIES
        or request.mask.window_left >= 0
        or (reads_lse(request) and stack().cann < (9, 0))
    ):
        return None
    assert request.qv is not None
    rope, latent, table = request.k, request.v, pages.table(request, live)
    if not (rope.is_contiguous() and latent.is_contiguous()):
        # The operator takes each part as a tensor of its own, so the pages in use are copied out of a joint cache.
        counts = torch.tensor([-(-s.seqlen_k // request.page_size) for s in live.values()], device="cpu")
        in_use = torch.arange(table.shape[1], device="cpu") < counts[:, None]
        index = (take(table, upload(in_use.nonzero().T, rope.device).unbind()),)
        rope, latent = take(rope, index), take(latent, index)
        table = upload(in_use.flatten().cumsum(0).view(in_use.shape).int() - 1, rope.device)
    queries = query_index(request, live)
    spare_heads = (1 << (request.heads - 1).bit_length()) - request.heads  # the operator needs a power of two
    q, q_rope = (torch.nn.functional.pad(flat(x)[queries], (0, 0, 0, spare_heads)) for x in (request.qv, request.q))
    options = {"query_rope": q_rope.contiguous(), "key_rope": rope.flatten(2), "block_size": request.page_size}
    out, lse, _ = _call(request, live, q, latent, latent, options | {"block_table": table})
    rows = Rows(out[:, : request.heads], None if lse is None else lse[:, : request.heads])
    return joined(request, [(queries, rows)])


def _call(request: Request, live: Live, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Rows:
    out, lse = torch.ops.npu.npu_fused_infer_attention_score(
        q.contiguous(), k.flatten(2), v.flatten(2), input_layout="TND", num_heads=q.shape[1],
        num_key_value_heads=request.heads_k, scale=request.scores.softmax_scale, softmax_lse_flag=reads_lse(request),
        actual_seq_lengths=list(accumulate(s.seqlen_q for s in live.values())),
        actual_seq_lengths_kv=[s.seqlen_k for s in live.values()], **operators.mask_options(request, live), **options,
    )  # fmt: skip
    return Rows(out, lse[..., 0] if reads_lse(request) else None)
