"""The 310P, on npu_prompt_flash_attention. There it has no lengths, pages, GQA, LSE or backward pass.

So the keys in use are gathered, and the sequences of one size share a call.
"""

import math

import torch
from einops import rearrange
from torch import Tensor

from ..._core.attention.features import FEATURES, features_of
from ..._core.attention.masking import visible_keys
from ..._core.attention.request import Facts, Request
from ..common.tensors import round_up, widened
from .tokens import Batch, Index, Rows, flat, grouped, is_cached, joined, longest, packed_keys, query_index
from .vendor import has_operator

_FEATURES = frozenset({
    "varlen", "causal", "window", "gqa", "head_dim_v", "seqused_q", "seqused_k", "leftpad", "batch_idx", "paged",
    "int8", "descale",
})  # fmt: skip
_MAX_BATCH = 128
_MAX_HEADS = 256
_MAX_HEAD_DIM = 512
_MAX_TOKENS = 65535
_MAX_MASKED_TOKENS = 16384  # the mask is square, and then takes 256 MB
_OPEN = 2**31 - 1


def obstacles(facts: Facts) -> list[str]:
    reasons = [f"{FEATURES[name].title} is not supported" for name in features_of(facts) if name not in _FEATURES]
    if facts.q.dtype != torch.float16:
        reasons.append(f"{facts.q.dtype} is not supported")
    if not has_operator("npu_prompt_flash_attention"):
        reasons.append("this torch_npu lacks npu_prompt_flash_attention")
    masked = facts.seqlen_q > 1 and max(facts.mask.window_left, facts.mask.window_right) >= 0
    if masked and (is_cached(facts) or (facts.layout.cu_seqlens_q is None and facts.seqlen_q != facts.seqlen_k)):
        reasons.append("causal and window_size need one query, or as many queries as keys and no cache,")
    for what, size, limit in (
        ("the number of heads", facts.heads, _MAX_HEADS),
        ("head_dim", max(facts.head_dim, facts.head_dim_v), _MAX_HEAD_DIM),
        ("the longest sequence", max(facts.seqlen_q, facts.seqlen_k), _MAX_MASKED_TOKENS if masked else _MAX_TOKENS),
    ):
        if size > limit:
            reasons.append(f"{what} is {size}; at most {limit} is supported")
    return [f"{reason} on the 310P" for reason in reasons]


def forward(batch: Batch) -> Rows:
    """For trimmed sequences."""
    parts = []
    for live in grouped(batch.live, lambda s: (s.seqlen_q, s.seqlen_k)):
        members = list(live.items())
        for start in range(0, len(members), _MAX_BATCH):
            parts.append(_attend(batch._replace(live=dict(members[start : start + _MAX_BATCH]))))
    return joined(batch.request, parts)


def _attend(batch: Batch) -> tuple[Index, Rows]:
    request, live = batch
    queries, (seqlen_q, seqlen_k) = query_index(request, live), longest(live)
    channels = max(32, round_up(max(request.head_dim, request.head_dim_v), 16))  # CANN takes 16 for its NZ format
    q, k, v = (
        rearrange(widened(x, channels), "(b s) h d -> b h s d", b=len(live))
        for x in (flat(request.q)[queries], *packed_keys(batch))
    )
    mask = None
    if seqlen_q == 1:  # the query heads of a group become the queries of one head
        q = rearrange(q, "b (kv g) 1 d -> b kv g d", kv=request.heads_k)
    else:
        k, v = (x.repeat_interleave(request.heads // request.heads_k, 1) for x in (k, v))
        if max(request.mask.window_left, request.mask.window_right) >= 0:
            mask = _square_mask(request, seqlen_q, seqlen_k)
            q, k, v = (torch.nn.functional.pad(x, (0, 0, 0, len(mask) - x.shape[2])) for x in (q, k, v))
    skips_upper_half = mask is not None and request.mask.window_right == 0 and seqlen_q == seqlen_k
    # The chip keeps its products in fp16, so q takes the scale's power of two, and keeps them in range.
    scale = request.scores.softmax_scale
    power = min(1.0, 2.0 ** math.frexp(scale)[1])
    out = torch.ops.npu.npu_prompt_flash_attention(
        (q * power).contiguous(), k.contiguous(), v.contiguous(), atten_mask=mask, num_heads=q.shape[1],
        input_layout="BNSD", scale_value=scale / power, pre_tokens=_OPEN, next_tokens=0 if skips_upper_half else _OPEN,
    )  # fmt: skip
    out = out.reshape(len(live), request.heads, -1, channels)[:, :, :seqlen_q]
    return queries, Rows(rearrange(out, "b h s d -> (b s) h d")[..., : request.head_dim_v], None)


def _square_mask(request: Request, seqlen_q: int, seqlen_k: int) -> Tensor:
    """The operator takes a mask only for as many queries as keys, and a multiple of 16. True hides a key."""
    places = torch.arange(round_up(max(seqlen_q, seqlen_k), 16), dtype=torch.int32, device=request.q.device)
    diagonal = places.clamp(max=seqlen_q - 1) + seqlen_k - seqlen_q  # padding repeats the last row, which sees a key
    first, end = visible_keys(request, diagonal[:, None], seqlen_k)
    return (places < first) | (places >= end)
