"""npu_fused_infer_attention_score in the TND layout, over a paged cache."""

from itertools import pairwise

import torch

from .machine import MACHINE, require, undefined
from .softmax import band, per_query_head, weights


def forward(a):
    q, heads_k = a.query, a.num_key_value_heads
    keys, values = (x.unflatten(2, (heads_k, -1)) for x in (a.key, a.value))
    spans = list(pairwise([0, *a.actual_seq_lengths]))
    _check(a, keys.shape[3], values.shape[3], [end - start for start, end in spans])
    if a.query_rope is not None:
        q, keys = torch.cat([q, a.query_rope], -1), torch.cat([keys, a.key_rope.unsqueeze(2)], -1)
    out, lse = undefined(*q.shape[:2], values.shape[3], dtype=q.dtype), undefined(*q.shape[:2], 1)
    for (start, end), row, seqlen_k in zip(spans, a.block_table, a.actual_seq_lengths_kv, strict=True):
        pages = row[: -(-seqlen_k // a.block_size)].long()
        k, v = (per_query_head(x[pages].flatten(0, 1)[:seqlen_k].transpose(0, 1), a.num_heads) for x in (keys, values))
        require(k.shape[1] == seqlen_k >= end - start, "key lengths are per sequence, and no shorter than the queries'")
        hidden = torch.tensor(False)
        if a.atten_mask is not None:
            hidden = band(a.atten_mask, a.sparse_mode, a.pre_tokens, a.next_tokens, end - start, seqlen_k)
        probabilities, top, total = weights(q[start:end].transpose(0, 1).float() @ k.mT * a.scale, hidden)
        out[start:end], lse[start:end] = (probabilities @ v).transpose(0, 1), (top + total.log()).transpose(0, 1)
    return out, lse


def _check(a, size, size_v, lengths):
    q, heads = a.query, a.num_heads
    require(MACHINE.has_cann(8, 5), "an older CANN takes fewer page sizes and dtypes")
    require(q.dtype == a.key.dtype == a.value.dtype and q.shape[1:] == (heads, size), "the query matches the cache")
    require(a.block_size % 16 == 0 and a.block_size <= 1024, "block_size")
    require(len(lengths) <= 4096 and sum(lengths) == len(q) <= 2**20 and min(lengths) > 0, "lengths are cumulative")
    require(a.sparse_mode in ((0,) if a.atten_mask is None else (3, 4)), "only the compressed mask is simulated")
    if a.query_rope is None:
        require(size == size_v in (64, 128, 256) or (size, size_v) == (192, 128), "the head sizes")
        require(size < 256 or MACHINE.has_cann(9, 0), "an older CANN has no head size of 256")
        require(size == size_v or MACHINE.chip != "950", "with pages, the 950 needs one head size")
        require(heads <= 64 * a.num_key_value_heads, "Nq / Nkv <= 64")
        require(a.atten_mask is not None, "users report a uniform average with no mask")
        return
    require(size == 512 and a.num_key_value_heads == 1 and a.key.data_ptr() == a.value.data_ptr(), "one latent head")
    require(a.query_rope.shape == (len(q), heads, 64) and a.key_rope.shape == (*a.key.shape[:2], 64), "rope has D = 64")
    require(heads in (1, 2, 4, 8, 16, 32, 64, 128) and max(lengths) <= 16, "MLA's heads and queries")
    require(a.sparse_mode == (3 if max(lengths) > 1 else 0), "MLA is causal")
    require(not a.softmax_lse_flag or MACHINE.has_cann(9, 0), "an older CANN has no LSE for MLA")
