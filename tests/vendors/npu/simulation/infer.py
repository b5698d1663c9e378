"""npu_fused_infer_attention_score, in the BSH layout. infer_packed.py has TND."""

import torch

from . import infer_packed
from .machine import MACHINE, require, undefined
from .softmax import band, per_query_head, weights

FP8 = torch.float8_e4m3fn
FORMATS_OF_MODE = {
    0: (torch.int8, torch.int32, FP8),
    1: (torch.int8, torch.int32, FP8),
    3: (torch.int8, torch.int32),
    4: (torch.int8, FP8),
    5: (torch.int8,),
}


def forward(a):
    require(all(x.is_contiguous() for x in vars(a).values() if torch.is_tensor(x)), "tensors are contiguous")
    require(a.query.dtype in (torch.float16, torch.bfloat16), "the query has 16 bits")
    if a.block_table is not None:
        _check_pages(a)
    out, lse = infer_packed.forward(a) if a.input_layout == "TND" else _padded(a)
    if hasattr(a, "out"):
        require([x.shape for x in a.out] == [out.shape, lse.shape], "the shapes of the outputs")
        return a.out[0].copy_(out), a.out[1].copy_(lse) if a.softmax_lse_flag else a.out[1]
    return out, lse if a.softmax_lse_flag else lse.new_empty(0)


def _padded(a):
    (batch, seqlen_q, width), heads = a.query.shape, a.num_heads
    heads_k, size = a.num_key_value_heads or heads, width // heads
    _check(a, heads_k, size)
    keys = _values(a, a.key, a.key_antiquant_scale, a.key_antiquant_mode, heads_k, size)
    values = _values(a, a.value, a.value_antiquant_scale, a.value_antiquant_mode, heads_k, size)
    out, lse = undefined(batch, seqlen_q, heads, size, dtype=a.query.dtype), undefined(batch, heads, seqlen_q, 1)
    for b, seqlen_k in enumerate(a.actual_seq_lengths_kv):
        used = a.actual_seq_lengths[b] if a.actual_seq_lengths and seqlen_q > 1 else seqlen_q
        require(used <= seqlen_q, "lengths are per sequence, and at most S")
        if not (used and seqlen_k):
            continue
        pages = [b] if a.block_table is None else a.block_table[b, : -(-seqlen_k // a.block_size)].long()
        k, v = (per_query_head(x[pages].flatten(0, 1)[:seqlen_k].transpose(0, 1), heads) for x in (keys, values))
        require(k.shape[1] == seqlen_k, "lengths are per sequence, and within the cache")
        hidden = torch.tensor(False)
        if a.atten_mask is not None and seqlen_q > 1:  # one query ignores sparse_mode and the window
            hidden = band(a.atten_mask, a.sparse_mode, a.pre_tokens, a.next_tokens, used, seqlen_k)
        elif a.atten_mask is not None:
            hidden = a.atten_mask[b, ..., :seqlen_k] | (torch.arange(seqlen_k) >= 512)  # as users report
        q = a.query[b, :used].view(used, heads, size).transpose(0, 1).float()
        probabilities, top, total = weights(q @ k.mT * a.scale, hidden)
        out[b, :used], lse[b, :, :used] = (probabilities @ v).transpose(0, 1), top + total.log()
    return out.flatten(2), lse


def _check(a, heads_k, size):
    q, k, v = a.query, a.key, a.value
    decode, stored = q.shape[1] == 1, k.dtype
    require(a.input_layout == "BSH" and k.dim() == 3 and a.pse_shift is None, "only this is simulated")
    require((k.shape, k.dtype) == (v.shape, v.dtype), "key and value are alike")
    require(k.shape[2] * (8 if stored == torch.int32 else 1) == heads_k * size, "H of the key is Nkv * D")
    require(a.num_heads <= 256 and a.num_heads % heads_k == 0 and a.num_heads <= 64 * heads_k, "Nq / Nkv <= 64")
    step = {torch.int8: 32, FP8: 32, torch.int32: 64}.get(stored, 16)
    require(size <= 512 and size % step == 0, "D is aligned, and at most 512")
    require(len(q) == len(a.actual_seq_lengths_kv) <= 65536, "there is one length for each of at most 65536 rows")
    require(not decode or max(a.actual_seq_lengths_kv) <= 262144, "one query takes at most 262144 keys")
    if a.atten_mask is not None and decode:
        slots = k.shape[1] * (1 if a.block_table is None else a.block_table.shape[1])
        require(a.sparse_mode == 0 and a.atten_mask.shape == (len(q), 1, 1, slots), "one query takes a B11S mask")
    elif a.atten_mask is not None:
        require(a.sparse_mode in (2, 3, 4), "only the compressed mask is simulated")
    if stored != q.dtype:
        require(decode, "a quantised cache takes one query")
        require(a.key_antiquant_mode == a.value_antiquant_mode, "key and value have one mode")
        require(stored in FORMATS_OF_MODE[a.key_antiquant_mode], "the mode takes this format")
        require(stored != FP8 or MACHINE.chip == "950", "fp8 needs the 950")
    if a.block_table is None:
        require(len(k) == len(q) and not a.block_size, "the cache has one row for each sequence")
        return
    require(a.block_size <= 512 and a.block_size % (step if decode else 128) == 0, "block_size")
    require(stored != torch.int32 or MACHINE.chip == "950", "paged int4 needs the 950")


def _check_pages(a):
    table, k, lengths = a.block_table, a.key, a.actual_seq_lengths_kv
    require(table.dtype == torch.int32 and table.dim() == 2 and len(table) == len(lengths), "the table is int32 [B, n]")
    require(table.min() >= 0 and table.max() < len(k), "block ids are valid")
    require(k.dim() == 3 and a.block_size == k.shape[1], "the cache is [blocks, block_size, H]")
    require(sum(-(-n // a.block_size) for n in lengths) <= len(k), "the pool covers every sequence")
    require(k.shape[2] * (8 if k.dtype == torch.int32 else 1) <= 65535, "H is at most 65535")
    require(k.numel() < 2**31, "the element count fits int32")


def _values(a, stored, scale, mode, heads_k, size):
    """(row or page, slot, head, channel)."""
    rows, slots = stored.shape[:2]
    if stored.dtype == torch.int32:
        octets = stored.view(torch.uint8).int()
        nibbles = torch.stack([octets % 16, octets // 16], -1)  # the low one comes first
        values = torch.where(nibbles < 8, nibbles, nibbles - 16).float().view(rows, slots, heads_k, size)
    else:
        values = stored.float().view(rows, slots, heads_k, size)
    require((scale is None) == (stored.dtype == a.query.dtype), "scales go with a quantised cache")
    if scale is None:
        return values
    require(mode == 0 or (mode >= 4) == (a.block_table is not None), "modes 4 and 5 are the paged ones")
    require(scale.dtype == (a.query.dtype if mode == 0 else torch.float32), "the dtype of the scale")
    shapes = {0: (1, heads_k * size), 1: (1, rows, slots), 4: (rows, slots)}
    require(scale.shape == shapes.get(mode, (rows, heads_k, slots)), "the shape of the scale")
    if mode == 0:
        return values * scale.view(heads_k, size)
    return values * (scale.view(rows, slots, 1, 1) if mode in (1, 4) else scale.transpose(1, 2)[..., None])
