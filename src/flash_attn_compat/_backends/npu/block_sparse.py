"""block_mask on npu_block_sparse_attention.

That operator keeps or drops whole blocks, and has no causal mask. So it gets only the blocks that the window leaves
whole. Those that the window cuts go through tiles.py, and the two results are merged by their LSE.
"""

from typing import NamedTuple

import torch
from einops import rearrange, reduce
from torch import Tensor

from ..._core.attention.features import has_tensor_masks
from ..._core.attention.request import AnyCall, Gradients, Request
from ..._core.attention.transfers import upload
from ..common.tensors import widened
from . import tiles
from .tokens import (
    Batch,
    Index,
    Rows,
    Saved,
    flat,
    grouped,
    integers,
    is_uniform,
    joined,
    key_index,
    packed_keys,
    placed,
    query_index,
    spread,
)
from .vendor import has_operator, stack


class _Call(NamedTuple):
    queries: Index
    qkv: list[Tensor]
    mask: Tensor  # (sequence, head, query block, key block); True keeps a block. The forward operator takes it as int8
    empty: Tensor  # (token, head) rows that keep no block
    lengths: tuple[list[int], list[int]]  # of each sequence, not cumulative
    layout: str


def fits(facts: AnyCall) -> bool:
    return (
        facts.mask.block_mask is not None
        and facts.q.dtype != torch.float32
        and facts.scores.alibi_slopes is None
        and facts.qv is None
        and not has_tensor_masks(facts)
        and max(facts.head_dim, facts.head_dim_v) <= 128
        and facts.mask.block_k % 128 == 0
        and not (
            tiles.cuts_keys(facts) and max(facts.mask.block_q, facts.mask.block_k) > 512
        )  # the cut ones would be too large
        and stack().cann >= (9, 0)
        and has_operator("npu_block_sparse_attention", "softmax_lse_flag")
    )


def fits_backward(facts: AnyCall) -> bool:
    if facts.options.deterministic:  # the operator makes no promise about the order of its sums
        return False
    return stack().chip != "950" and has_operator("npu_block_sparse_attention_backward")


def forward(batch: Batch, inner_precise: int) -> Rows:
    request = batch.request
    group = request.heads // request.heads_k
    channels = 64 if max(request.head_dim, request.head_dim_v) <= 64 else 128
    call = _call(batch, channels, repeats=1 if 64 % group == 0 else group)
    out, lse = torch.ops.npu.npu_block_sparse_attention(
        *call.qkv, call.mask.to(torch.int8), [request.mask.block_q, request.mask.block_k], q_input_layout=call.layout,
        kv_input_layout=call.layout, num_key_value_heads=call.qkv[1].shape[1], scale_value=request.scores.softmax_scale,
        inner_precise=inner_precise, actual_seq_lengths=call.lengths[0],
        actual_seq_lengths_kv=call.lengths[1], softmax_lse_flag=1,
    )  # fmt: skip
    out = _tokens_first(out)[..., : request.head_dim_v].masked_fill(call.empty[..., None], 0)
    lse = _tokens_first(lse)[..., 0].masked_fill(call.empty, -torch.inf)
    whole = joined(request, [(call.queries, Rows(out, lse))])
    return _merged(whole, tiles.forward(batch, edges_only=True)) if tiles.cuts_keys(request) else whole


def backward(batch: Batch, saved: Saved) -> Gradients:
    """CANN 9.0 has this for neither TND nor GQA. So sequences of one size share a call, with their keys repeated."""
    request, dqs, dks, dvs = batch.request, [], [], []
    group = request.heads // request.heads_k
    for live in grouped(batch.live, lambda s: (s.seqlen_q, s.seqlen_k)):
        call = _call(batch._replace(live=live), 128, repeats=group)
        out, lse, dout = Saved(*(x[call.queries] for x in saved)).without(call.empty)
        grads = torch.ops.npu.npu_block_sparse_attention_backward(
            _laid_out(dout, 128, call.layout, len(live)), *call.qkv, _laid_out(out, 128, call.layout, len(live)),
            _laid_out(lse[..., None], 1, call.layout, len(live)), call.mask,
            [request.mask.block_q, request.mask.block_k], *call.lengths, call.layout, call.layout, request.heads,
            request.scores.softmax_scale,
        )  # fmt: skip
        sizes = request.head_dim, request.head_dim, request.head_dim_v
        dq, dk, dv = (_tokens_first(grad)[..., :size] for grad, size in zip(grads, sizes, strict=True))
        if group > 1:
            dk, dv = (reduce(x.float(), "t (kv g) d -> t kv d", "sum", g=group) for x in (dk, dv))
        keys = key_index(request, live)
        dqs.append((call.queries, dq))
        dks.append((keys, dk))
        dvs.append((keys, dv))
    whole = Gradients(placed(request.q, dqs), placed(request.k, dks), placed(request.v, dvs))
    if not tiles.cuts_keys(request):
        return whole
    return Gradients(*map(torch.add, tiles.backward(batch, saved, edges_only=True)[:3], whole[:3]))


def _call(batch: Batch, channels: int, repeats: int) -> _Call:
    request, live = batch
    lengths = [s.seqlen_q for s in live.values()], [s.seqlen_k for s in live.values()]
    queries, (k, v) = query_index(request, live), packed_keys(batch)
    if repeats > 1:
        k, v = (x.repeat_interleave(repeats, 1) for x in (k, v))
    layout = "BNSD" if is_uniform(live) else "TND"
    qkv = [_laid_out(x, channels, layout, len(live)) for x in (flat(request.q)[queries], k, v)]

    mask = _whole_blocks_kept(request, list(live), *lengths)
    empty = ~mask.any(-1)
    mask[..., 0] |= empty  # the operator needs a block in every row
    run, place = spread(lengths[0])
    run, block = upload(torch.stack([run, place // request.mask.block_q]), mask.device)
    return _Call(queries, qkv, mask.contiguous(), empty.transpose(1, 2)[run, block], lengths, layout)


def _whole_blocks_kept(request: Request, indices: list[int], lengths_q: list[int], lengths_k: list[int]) -> Tensor:
    mask = request.mask.block_mask
    assert mask is not None
    index, seqlen_q, seqlen_k = integers([indices, lengths_q, lengths_k], mask.device)[..., None, None, None]
    first_query = torch.arange(0, max(lengths_q), request.mask.block_q, device=mask.device)[:, None]
    blocks = torch.arange(-(-max(lengths_k) // request.mask.block_k), device=mask.device)
    first, end = tiles.whole_blocks(request, first_query, seqlen_q, seqlen_k)
    kept = mask[index.flatten() % len(mask), :, : len(first_query), : len(blocks)] != 0
    return (kept & (blocks >= first) & (blocks < end)).repeat_interleave(request.heads // mask.shape[1], 1)


def _merged(first: Rows, second: Rows) -> Rows:
    assert first.lse is not None and second.lse is not None
    lse = torch.logaddexp(first.lse, second.lse)
    shares = [(part - lse).exp().where(part != -torch.inf, 0)[..., None] for part in (first.lse, second.lse)]
    return Rows((first.out * shares[0] + second.out * shares[1]).to(first.out.dtype), lse)


def _laid_out(x: Tensor, channels: int, layout: str, sequences: int) -> Tensor:
    x = rearrange(x, "(b s) h d -> b h s d", b=sequences) if layout == "BNSD" else x
    return widened(x, channels).contiguous()


def _tokens_first(x: Tensor) -> Tensor:
    return rearrange(x, "b h s d -> (b s) h d") if x.dim() == 4 else x
