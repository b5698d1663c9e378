"""npu_fusion_attention, its gradient, and the _v2 of both."""

from itertools import pairwise

import torch

from .machine import MACHINE, require, undefined
from .softmax import band, per_query_head, transposed, weights


def forward(a, v2=False):
    _check(a, 768 if MACHINE.has_cann(8, 5) and not v2 else 512)
    seed = offset = 0
    if a.keep_prob < 1 and not (v2 and MACHINE.chip == "950"):  # there, _v2 does not ask the generator
        seed, offset = MACHINE.seed, MACHINE.offset
        MACHINE.offset += 12
    out = undefined(*_out_shape(a), dtype=a.query.dtype)
    statistics = [undefined(*_statistics_shape(a)) for _ in "ms"]
    for b, (q, k, v, result, top, total) in enumerate(_sequences(a, [out], [], statistics)):
        scores, hidden = _scores(a, b, q, k, a.scale)
        if not scores.numel():
            continue
        if a.pse is not None:  # the kernels give a hidden key the lowest float, with which a bias could tie
            require(scores.amin() > torch.finfo(torch.float32).min, "no score is that of a hidden key")
        probabilities, top[:], total[:] = weights(scores, hidden)
        result[:] = (probabilities * keep(a.keep_prob, seed, offset, b, scores.shape)) @ per_query_head(v, len(q))
    return out, *statistics, out.new_empty(0), seed, offset, _count(a)


def backward(a):
    _check(a, 512)
    if a.input_layout == "TND" and a.sparse_mode == 4:
        require(sum(_sides(a)) > 0, "the TND backward needs a band wider than the diagonal")
    require(a.dy.shape == a.attention_in.shape == _out_shape(a), "dy and attention_in have the output's shape")
    require(a.dy.dtype == a.attention_in.dtype == a.query.dtype, "dy and attention_in have the query's dtype")
    for x in a.softmax_max, a.softmax_sum:
        require(x.shape == _statistics_shape(a) and x.dtype == torch.float32, "the statistics are the forward's")
        require(torch.equal(x[..., :1].expand_as(x).nan_to_num(), x.nan_to_num()), "a statistic is repeated 8 times")
    require(a.keep_prob == 1 or a.numels == _count(a), "numels is the length of the dropout mask")
    dq, dk, dv = (undefined(*x.shape, dtype=x.dtype) for x in (a.query, a.key, a.value))
    statistics = [a.softmax_max.contiguous(), a.softmax_sum.contiguous()]
    for b, parts in enumerate(_sequences(a, [a.attention_in, a.dy, dq], [dk, dv], statistics)):
        q, k, v, out, dout, dq_b, dk_b, dv_b, top, total = parts
        scores, hidden = _scores(a, b, q, k, a.scale_value)
        probabilities = (scores.masked_fill(hidden, -torch.inf) - top[..., :1]).exp() / total[..., :1]
        kept = keep(a.keep_prob, a.seed, a.offset, b, scores.shape)
        dq_b[:], dk_b[:], dv_b[:] = transposed(q, k, v, out, dout, probabilities, a.scale_value, kept)
    return dq, dk, dv


def keep(keep_prob, seed, offset, sequence, shape):
    if keep_prob == 1:
        return 1.0
    generator = torch.Generator().manual_seed(hash((seed, offset, sequence)) % 2**32)
    return (torch.rand(shape, generator=generator) < keep_prob) / keep_prob


def _check(a, max_channels):
    q, k, v, layout = a.query, a.key, a.value, a.input_layout
    require(layout in ("BSND", "BNSD", "TND") and q.dim() == k.dim() == len(layout), "the layout names every axis")
    require(q.dtype in (torch.float16, torch.bfloat16, torch.float32), "the query is a float")
    require(q.dtype == k.dtype == v.dtype, "query, key and value have one dtype")
    require(k.shape[:-1] == v.shape[:-1] and v.shape[-1] <= q.shape[-1] == k.shape[-1] <= max_channels, "Dv <= D")
    require(k.shape == v.shape or MACHINE.has_cann(8, 5), "an older CANN may need one shape for key and value")
    require(q.numel() and k.numel(), "no tensor is empty")
    heads, heads_k = q.shape[layout.index("N")], k.shape[layout.index("N")]
    require(a.head_num == heads <= 256 and heads % heads_k == 0, "head_num is Nq, at most 256, a multiple of Nkv")
    tokens = layout.index("T" if layout == "TND" else "S")
    require(max(q.shape[tokens], k.shape[tokens]) <= 10**6, "S and T are at most 1M")
    require(0 < a.keep_prob <= 1, "keep_prob is in (0, 1]")
    require(a.sync or not MACHINE.capturing, "without sync, a second stream joins the capture and never leaves it")
    require(not a.sync or a.keep_prob == 1, "with dropout, sync waits for the device")
    require(a.sparse_mode in range(5) and a.inner_precise == 0, "only these modes are simulated")
    require(getattr(a, "sink", None) is None and not getattr(a, "softmax_layout", ""), "this is not simulated")
    require(a.atten_mask is None or a.atten_mask.dtype in (torch.bool, torch.uint8), "the mask is bool or uint8")
    if layout != "TND":
        require(len(q) == len(k) <= 2 * 10**6, "B is the same for query and key, and at most 2M")
        require(a.actual_seq_qlen is None and a.actual_seq_kvlen is None, "lengths go with TND")
        return
    require(0 < len(a.actual_seq_qlen) == len(a.actual_seq_kvlen) <= 1024, "there are 1 to 1024 sequences")
    for ends, x in (a.actual_seq_qlen, q), (a.actual_seq_kvlen, k):
        require(ends == sorted(ends) and ends[-1] <= len(x), "lengths are cumulative, and within T")


def _out_shape(a):
    return (*a.query.shape[:-1], a.value.shape[-1])


def _sides(a):
    return (a.pre_tokens, a.next_tokens) if hasattr(a, "pse_type") else (a.pre_tockens, a.next_tockens)


def _statistics_shape(a):
    q = a.query.transpose(1, 2) if a.input_layout == "BSND" else a.query
    return (*q.shape[:-1], 8)


def _count(a):
    return sum(len(q) * q.shape[1] * k.shape[1] for q, k, _ in _sequences(a, [], [], []))


def _sequences(a, like_q, like_k, statistics):
    """Views, (head, token, channel), of q, k, v and the other tensors."""
    sides = [(a.query, 0), (a.key, 1), (a.value, 1), *((x, 0) for x in like_q), *((x, 1) for x in like_k)]
    if a.input_layout != "TND":
        for b in range(len(a.query)):
            views = [x[b].transpose(0, 1) if a.input_layout == "BSND" else x[b] for x, _ in sides]
            yield *views, *(x[b] for x in statistics)
        return
    for spans in zip(pairwise([0, *a.actual_seq_qlen]), pairwise([0, *a.actual_seq_kvlen]), strict=True):
        views = [x[slice(*spans[side])].transpose(0, 1) for x, side in sides]
        # Whatever their shape says, the statistics of a sequence are stored head by head.
        yield *views, *(x[slice(*spans[0])].view(a.head_num, views[0].shape[1], 8) for x in statistics)


def _scores(a, b, q, k, scale):
    (heads, seqlen_q, _), seqlen_k = q.shape, k.shape[1]
    products, batch = q.float() @ per_query_head(k, heads).mT, len(a.actual_seq_qlen or a.query)
    pse_type = getattr(a, "pse_type", 1)
    if a.pse is None:
        require(pse_type == 1, "pse_type needs a pse")
        scores = products * scale
    elif pse_type == 2:
        require(seqlen_q == seqlen_k > 0, "pse_type 2 needs Sq = Skv")
        require(a.pse.dtype == torch.float32 and a.pse.shape in ((heads,), (batch, heads)), "slopes are fp32 [B, N]")
        distance = (torch.arange(seqlen_q)[:, None] - torch.arange(seqlen_k)).abs()
        scores = products * scale - a.pse.expand(batch, -1)[b, :, None, None] * distance
    else:
        require(a.input_layout != "TND" and a.pse.dtype == q.dtype, "a pse is dense, in the query's dtype")
        require(a.pse.shape == (batch, heads, seqlen_q, seqlen_k), "a pse is BNSS")
        scores = (products + a.pse[b]) * scale if pse_type == 1 else products * scale + a.pse[b]

    if a.atten_mask is None:
        return scores, torch.tensor(False)
    if a.sparse_mode < 2:
        require(a.sparse_mode == 1 and a.input_layout != "TND", "only this full mask is simulated")
        require(a.atten_mask.shape in [(batch, n, seqlen_q, seqlen_k) for n in (1, heads)], "a mask is BNSS or B1SS")
        return scores, a.atten_mask[b].bool()
    sides = _sides(a)
    hidden = band(a.atten_mask, a.sparse_mode, *sides, seqlen_q, seqlen_k)
    if a.input_layout == "TND" and a.sparse_mode > 2:
        ahead = sides[1] if a.sparse_mode == 4 else 0
        require(sides[0] >= 0 and seqlen_q - ahead <= seqlen_k, "TND allows no row without a key")
    return scores, hidden
