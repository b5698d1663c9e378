"""Decode and paged attention on npu_fused_infer_attention_score, which reads the cache in place."""

from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor

from ..._core.attention.quantization import QUANTIZED, without_repeats
from ..._core.attention.request import AnyCall, Facts, Request
from ..._core.attention.sequences import Sequence
from ..._core.attention.transfers import upload
from ..common.results import reads_lse
from . import operators, pages
from .tokens import Batch, Index, Live, Rows, flat, grouped, is_cached, joined, longest, query_index, spread
from .vendor import has_operator, stack

_MAX_BATCH = 65536
_MAX_DECODE_KEYS = 262144
_MAX_PAGE_SIZE = 512
_MAX_HEAD_DIM = 512
_MAX_GROUP = 64  # query heads for each key head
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
_GRANULARITIES = {"channel": "tensor, head or channel", "token": "token across all heads"}


def forward(batch: Batch) -> Rows | None:
    """For trimmed sequences. None if they are beyond the operator's limits, so that their keys must be gathered."""
    request = batch.request
    if not takes_tensors(request) or not pages.can_hide_first_keys(batch):
        return None
    groups = _groups(request, batch.live)
    if not all(_takes_sequences(request, live) for live in groups):
        return None
    if not (request.k.is_contiguous() and request.v.is_contiguous()) or _scales_cost_more(batch):
        return None
    return joined(request, [_attend(batch._replace(live=live)) for live in groups])


def takes_tensors(call: AnyCall) -> bool:
    k, v, form = call.k, call.v, _format(call)
    alignment = _ALIGNMENT.get(form, 16)
    if not (is_cached(call) or form) or not pages.is_plain_inference(call) or call.qv is not None:
        return False
    if call.page_size and (call.page_size % alignment or call.page_size > _MAX_PAGE_SIZE or not pages.fits_pool(call)):
        return False
    return (
        (len(k.shape), k.shape, k.dtype) == (4, v.shape, v.dtype)
        and call.head_dim % alignment == 0
        and call.head_dim <= _MAX_HEAD_DIM
        and call.heads <= _MAX_GROUP * call.heads_k
        and has_operator("npu_fused_infer_attention_score", "key_antiquant_mode", "softmax_lse_flag")
    )


def advice(facts: Facts) -> list[str]:
    """For a quantised cache that only its scales keep from being read in place."""
    if not _format(facts) or stack().chip == "310P" or _reads_in_place(facts, _granularity(facts)):
        return []
    wanted = ", or for each ".join(text for name, text in _GRANULARITIES.items() if _reads_in_place(facts, name))
    remedy = f"with a scale for each {wanted}" if wanted else "only without pages on this chip"
    return [f"the keys in use are dequantised at every step; {_format(facts)} is read in place {remedy}"]


def _reads_in_place(call: AnyCall, granularity: str) -> bool:
    if _format(call) == "int4" and call.page_size and stack().chip != "950":
        return False
    return _format(call) in _MODES.get((granularity, call.page_size > 0), (0, ()))[1]


def _takes_sequences(request: Request, live: Live) -> bool:
    form, rows = _format(request), _rows(request, live)
    if form and not _reads_in_place(request, _granularity(request)):
        return False
    if request.page_size:
        if not pages.pool_covers(request, live):
            return False
    elif len(set(rows)) < len(live) or _pads_much(max(rows) + 1, live):
        return False
    if max(rows) >= _MAX_BATCH:
        return False
    extended = pages.from_page_starts(request, live)
    seqlen_q, seqlen_k = longest(extended)
    if seqlen_q > 1:
        return not form and request.page_size % 128 == 0
    if extended != live:  # for one query the operator ignores a window, and with a mask it loses keys after the 512th
        return False
    return (seqlen_k if request.page_size else request.capacity) <= _MAX_DECODE_KEYS


def _scales_cost_more(batch: Batch) -> bool:
    """Whether the scales of the whole cache would be copied, and that takes more memory than gathering its keys."""
    request, live = batch
    if not _format(request) or _granularity(request) == "channel":
        return False
    scales = _arranged_scales(request, slice(None if request.page_size else max(_rows(request, live)) + 1))
    copied = sum(4 * x.numel() for x in scales if x.dtype != torch.float32 or not x.is_contiguous())
    return copied > 4 * sum(s.seqlen_k for s in live.values()) * request.heads_k * request.head_dim


def _groups(request: Request, live: Live) -> list[Live]:
    """Queries are padded to one length. Where that would waste much, sequences of similar length share a call."""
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
    request, live = batch.request, pages.from_page_starts(batch.request, batch.live)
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
        places = upload(torch.tensor(rows, device="cpu")[run] * seqlen_q + place, q.device)
        q = q.new_zeros(count * seqlen_q, *q.shape[1:]).index_put_((places,), q)

    options: dict[str, Any] = pages.table_options(request, live) if request.page_size else {}
    if seqlen_q > 1:
        options |= operators.mask_options(request, live) | {"actual_seq_lengths": [s.seqlen_q for s in lined_up]}
    in_use = slice(None if request.page_size else count)
    factors: list[Tensor] = []
    if _format(request):
        scales, factors = _scale_options(request, in_use)
        options |= scales
    q = (q * factors[0]).to(q.dtype) if factors else q
    out, lse = _call(
        q.reshape(count, seqlen_q, -1).contiguous(), request.k[in_use].flatten(2), request.v[in_use].flatten(2),
        input_layout="BSH", num_heads=request.heads, num_key_value_heads=request.heads_k,
        scale=request.scores.softmax_scale, actual_seq_lengths_kv=[s.seqlen_k for s in lined_up],
        softmax_lse_flag=reads_lse(request), **options,
    )  # fmt: skip
    lse = rearrange(lse, "b h s 1 -> (b s) h")[places] if reads_lse(request) else None
    out = out.view(q.shape)[places]
    return queries, Rows(out.mul_(factors[1]) if factors else out, lse)


def _call(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    operator = torch.ops.npu.npu_fused_infer_attention_score
    if v.dtype != torch.int32:
        return operator(q, k, v, **options)
    # torch_npu 2.9.0 would size the output by the words of an int4 cache, and not by its channels.
    lse = q.new_empty(len(q), options["num_heads"], q.shape[1], 1, dtype=torch.float32)
    return operator.out(q, k, v, **options, out=[torch.empty_like(q), lse])


def _format(call: AnyCall) -> str:
    return QUANTIZED[call.k.dtype].name if call.k.dtype in QUANTIZED else ""


def _granularity(call: AnyCall) -> str:
    """The coarsest scales that can stand for both k's and v's."""
    scales = call.storage.k_scale, call.storage.v_scale
    shapes = [(without_repeats(x) if isinstance(x, Tensor) else x).shape for x in scales if x is not None]
    varying = {axis for shape in shapes for axis in range(-len(shape), 0) if shape[axis] > 1}
    if not varying & {-4, -3}:
        return "channel"
    return "element" if -1 in varying else "token and head" if -2 in varying else "token"


def _arranged_scales(request: Request, rows: slice) -> list[Tensor]:
    """Those of k and v, with the operator's axes."""
    granularity = _granularity(request)

    def arranged(scale: Tensor | None) -> Tensor:
        assert scale is not None
        scale = scale.expand(*request.k.shape[:-1], request.head_dim)[rows]
        if granularity == "channel":
            return scale[0, 0].reshape(1, -1)
        if granularity == "token":
            return scale[:, :, 0, 0] if request.page_size else scale[None, :, :, 0, 0]
        return rearrange(scale[..., 0], "row slot head -> row head slot")

    return [arranged(request.storage.k_scale), arranged(request.storage.v_scale)]


def _scale_options(request: Request, rows: slice) -> tuple[dict[str, Any], list[Tensor]]:
    """Scales for each channel take the dtype of q. What fp16 loses of them comes back as factors of q and out."""
    mode, _ = _MODES[_granularity(request), request.page_size > 0]
    given = exact = _arranged_scales(request, rows)
    factors = []
    if not mode and request.q.dtype == torch.float16:
        given = [x.abs().clamp(min=torch.finfo(torch.float16).tiny).half() for x in exact]
        sizes = {"kv": request.heads_k, "g": request.heads // request.heads_k}
        factors = [repeat(x.float() / y, "1 (kv d) -> (kv g) d", **sizes) for x, y in zip(exact, given, strict=True)]
    k, v = (x.to(torch.float32 if mode else request.q.dtype).contiguous() for x in given)
    scales = {"key_antiquant_scale": k, "value_antiquant_scale": v}
    return {**scales, "key_antiquant_mode": mode, "value_antiquant_mode": mode}, factors
