"""Decode and paged attention on npu_fused_infer_attention_score, which reads the cache where it lies."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ...core.attention.quantization import QUANTIZED
from ...core.attention.request import Request
from ...core.attention.sequences import Sequence
from ..common.results import reads_lse
from . import operators
from .tokens import Batch, Index, Live, Rows, flat, grouped, joined, query_index, spread
from .vendor import has_operator, stack

_MAX_BATCH = 65536
_MAX_DECODE_KEYS = 262144
_ALIGNMENT = {"int8": 32, "fp8": 32, "int4": 64}  # of head_dim and the page size; 16 for a float cache
# The antiquant mode and the formats that it takes, by what the scales vary with and whether the cache is paged.
_MODES = {
    ("channel", False): (0, ("int8", "int4", "fp8")),
    ("channel", True): (0, ("int8", "int4", "fp8")),
    ("token", False): (1, ("int8", "int4", "fp8")),
    ("token", True): (4, ("int8", "fp8")),
    ("token and head", False): (3, ("int8", "int4")),
    ("token and head", True): (5, ("int8",)),
}


def forward(batch: Batch) -> Rows | None:
    """For trimmed sequences. None if they are beyond the operator's limits, so that their keys must be gathered."""
    request = batch.request
    if not _takes_tensors(request) or any(s.k_start for s in batch.live.values()):
        return None  # the operator cannot skip a sequence's first keys, and ignores windows when decoding
    groups = _groups(request, batch.live)
    if not all(_takes_sequences(request, live) for live in groups):
        return None
    return joined(request, [_attend(batch._replace(live=live)) for live in groups])


def _takes_tensors(request: Request) -> bool:
    k, v, form = request.k, request.v, _format(request)
    cached = request.from_cache or request.page_size or request.seqused_k is not None or form
    if not cached or request.needs_grad or request.dropout_p or request.alibi_slopes is not None:
        return False
    if form and form not in _MODES.get((_granularity(request), request.page_size > 0), (0, ()))[1]:
        return False
    alignment = _ALIGNMENT.get(form, 16)
    if request.page_size and (
        request.page_size % alignment
        or request.page_size > 512
        or request.heads_k * request.head_dim > 65535
        or k.numel() >= 2**31
        or (form == "int4" and stack().chip != "950")
    ):
        return False
    return (
        request.q.dtype != torch.float32
        and (k.dim(), k.shape, k.dtype) == (4, v.shape, v.dtype)
        and k.is_contiguous()
        and v.is_contiguous()
        and request.head_dim % alignment == 0
        and request.heads <= 64 * request.heads_k
        and has_operator("npu_fused_infer_attention_score", "key_antiquant_mode", "softmax_lse_flag")
    )


def _takes_sequences(request: Request, live: Live) -> bool:
    found, rows = live.values(), _rows(request, live)
    if request.page_size:
        if sum(-(-s.seqlen_k // request.page_size) for s in found) > len(request.k):
            return False  # shared pages count once for each sequence
    elif len(set(rows)) < len(live) or _pads_much(max(rows) + 1, live):
        return False
    if max(rows) >= _MAX_BATCH:
        return False
    if any(s.seqlen_q > 1 for s in found):
        return not _format(request) and request.page_size % 128 == 0
    return (max(s.seqlen_k for s in found) if request.page_size else request.capacity) <= _MAX_DECODE_KEYS


def _groups(request: Request, live: Live) -> list[Live]:
    """Queries are padded to one length. Where that would waste much, sequences of like length share a call."""
    if not request.page_size or not _pads_much(len(live), live):
        return [live]
    return grouped(live, lambda s: s.seqlen_q.bit_length() // 2)


def _pads_much(rows: int, live: Live) -> bool:
    lengths = [s.seqlen_q for s in live.values()]
    return rows * max(lengths) > max(4 * sum(lengths), 4096)


def _rows(request: Request, live: Live) -> list[int]:
    """Each sequence's place in the operator's batch. Without pages, that is its row of the cache."""
    return list(range(len(live))) if request.page_size else [s.k_row for s in live.values()]


def _attend(batch: Batch) -> tuple[Index, Rows]:
    request, host, live = batch
    rows = _rows(request, live)
    by_row = dict(zip(rows, live.values(), strict=True))
    idle = Sequence(0, 0, 1, 0, 0, 1)  # a length of 0 is undefined, and this row's result is not read
    lined_up = [by_row.get(row, idle) for row in range(max(rows) + 1)]
    count, seqlen_q = len(lined_up), max(s.seqlen_q for s in lined_up)

    queries = query_index(request, live)
    q = flat(request.q)[queries]
    places: Index = slice(None)
    if len(q) < count * seqlen_q or rows != sorted(rows):
        run, place = spread(s.seqlen_q for s in live.values())
        places = (torch.tensor(rows, device="cpu")[run] * seqlen_q + place).to(q.device)
        q = q.new_zeros(count * seqlen_q, *q.shape[1:]).index_put_((places,), q)

    options = operators.mask_options(request, live)
    if seqlen_q > 1:
        options["actual_seq_lengths"] = [s.seqlen_q for s in lined_up]
    if host.block_table is not None:
        pages = -(-max(s.seqlen_k for s in lined_up) // request.page_size)
        # Entries that are not in use may hold anything, and the operator checks none.
        table = host.block_table[[s.k_row for s in lined_up], :pages].clamp(0, len(request.k) - 1)
        options.update(block_table=table.int().contiguous().to(q.device), block_size=request.page_size)
    in_use = slice(None if request.page_size else count)
    if _format(request):
        options.update(_scales(request, in_use))
    out, lse = torch.ops.npu.npu_fused_infer_attention_score(
        q.reshape(count, seqlen_q, -1).contiguous(), request.k[in_use].flatten(2), request.v[in_use].flatten(2),
        input_layout="BSH", num_heads=request.heads, num_key_value_heads=request.heads_k, scale=request.softmax_scale,
        actual_seq_lengths_kv=[s.seqlen_k for s in lined_up], softmax_lse_flag=reads_lse(request), **options,
    )  # fmt: skip
    lse = rearrange(lse, "b h s 1 -> (b s) h")[places] if reads_lse(request) else None
    return queries, Rows(out.view(q.shape)[places], lse)


def _format(request: Request) -> str:
    return QUANTIZED[request.k.dtype].name if request.k.dtype in QUANTIZED else ""


def _granularity(request: Request) -> str:
    """The coarsest scales that can stand for both k's and v's."""
    scales = [scale for scale in (request.k_scale, request.v_scale) if scale is not None]
    varying = {axis for x in scales for axis in range(-x.dim(), 0) if x.shape[axis] > 1 and x.stride(axis)}
    if not varying & {-4, -3}:
        return "channel"
    return "element" if -1 in varying else "token and head" if -2 in varying else "token"


def _scales(request: Request, rows: slice) -> dict[str, Any]:
    granularity = _granularity(request)

    def arranged(scale: Tensor | None) -> Tensor:
        assert scale is not None
        scale = scale.expand(*request.k.shape[:-1], request.head_dim)[rows]
        if granularity == "channel":
            return scale[0, 0].reshape(1, -1).to(request.q.dtype).contiguous()
        if granularity == "token":
            return (scale[:, :, 0, 0] if request.page_size else scale[None, :, :, 0, 0]).float().contiguous()
        return rearrange(scale[..., 0], "row slot head -> row head slot").float().contiguous()

    mode, _ = _MODES[granularity, request.page_size > 0]
    scales = {"key_antiquant_scale": arranged(request.k_scale), "value_antiquant_scale": arranged(request.v_scale)}
    return {**scales, "key_antiquant_mode": mode, "value_antiquant_mode": mode}
