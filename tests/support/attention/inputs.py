"""Turns a case into a call. Every slot that the call must not use holds NaN."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

import torch

import flash_attn_compat as fa
from flash_attn_compat import fa3

from . import oracle
from .masks import add_masks

STORAGE = {"int8": torch.int8, "int4": torch.int32, "fp8": torch.float8_e4m3fn}


@dataclass
class Call:
    fn: object
    tensors: dict  # q, k and v under the function's own names, in that order
    options: dict
    q_places: list  # each sequence's index into q
    k_places: list
    keys: torch.Tensor = None  # what k stands for once the call has run, in float64
    values: torch.Tensor = None
    masks: list = field(default_factory=list)
    queries: torch.Tensor = None  # what q stands for once it is rotated


def build(case, dtype):
    torch.manual_seed(case.seed)
    (heads, heads_k), batch = case.heads, len(case.lengths)
    q_lengths, k_lengths = [q for q, _ in case.lengths], [k for _, k in case.lengths]
    options = {"causal": case.causal, "window_size": case.window, "softmax_scale": case.scale, "softcap": case.softcap}
    functions = fa3 if case.fa3 else fa
    if case.layout == "varlen":
        fn, names = functions.flash_attn_varlen_func, ("q", "k", "v")
        rooms = [length + case.unused_queries for length in q_lengths]
        options |= {"cu_seqlens_q": _offsets(rooms), "max_seqlen_q": max(rooms, default=0)}
        options |= {"seqused_q": torch.tensor(q_lengths, dtype=torch.int32)} if case.unused_queries else {}
        options |= {"cu_seqlens_k": _offsets(k_lengths), "max_seqlen_k": max(k_lengths, default=0)}
        q_shape, q_places = _packed(q_lengths, case.tail, case.unused_queries)
    else:
        cached = case.layout == "cache"
        fn = functions.flash_attn_with_kvcache if cached else functions.flash_attn_func
        names = ("q", "k_cache", "v_cache") if cached else ("q", "k", "v")
        q_shape, q_places = (batch, q_lengths[0]), [(b, torch.arange(q_lengths[0])) for b in range(batch)]
    k_shape, k_places = _place_keys(case, k_lengths, options)

    q = _filled((*q_shape, heads, case.head_dim), q_places, dtype) * case.magnitude
    call = Call(fn, {"q": q}, options, q_places, k_places, queries=q)
    call.keys = _add_keys(call, case, names[1], (*k_shape, heads_k, case.head_dim), dtype)
    call.values = _add_keys(call, case, names[2], (*k_shape, heads_k, case.head_dim_v or case.head_dim), dtype)
    call.masks = [oracle.visible(*pair, case.causal, case.window, case.chunk) for pair in case.lengths]
    if case.sparse:
        _add_sparsity(call, case, q_shape)
    if case.attn_mask or case.attn_bias or case.key_ranges or case.tree:
        add_masks(call, case, dtype, q_shape)
    if case.alibi:
        options["alibi_slopes"] = torch.rand((batch, heads) if case.alibi == "batch" else (heads,)) * 0.3
    if case.sinks:
        options["s_aux"] = torch.randn(heads) * 2 + 1
    if case.dropout:
        options["dropout_p"] = case.dropout
    if case.num_splits:
        options["num_splits"] = case.num_splits
    if case.deterministic:
        options["deterministic"] = True
    if case.chunk:
        options["attention_chunk"] = case.chunk
    if case.qv:
        options["qv"] = _filled((*q_shape, heads, call.values.shape[-1]), q_places, dtype)
    if case.descales:
        options |= {f"{name}_descale": torch.rand(batch, heads_k) + 0.4 for name in "qkv"}  # q's is ignored
        call.tensors |= {name: call.tensors[name].to(STORAGE["fp8"]) for name in names[1:]}
        options |= {name: options[name].to(STORAGE["fp8"]) for name in "kv" if case.append}
    if case.rotary:
        _add_rotary(call, case, dtype)
    if case.fa3 and case.page_size:
        options["page_table"] = options.pop("block_table")
    return call


def restride(x, strides):
    """The same values in another memory layout."""
    if strides == "heads_first":
        return x.transpose(-3, -2).contiguous().transpose(-3, -2)
    if strides == "channel":
        return x.transpose(-2, -1).contiguous().transpose(-2, -1)
    if strides == "sliced":
        wider = x.new_empty(*x.shape[:-2], x.shape[-2] + 1, x.shape[-1] + 3)
        return wider[..., 1:, 1:-2].copy_(x)
    return x


def _offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def _packed(lengths, tail, gap=0):
    starts = _offsets([length + gap for length in lengths]).tolist()
    return (starts[-1] + tail,), [(start + torch.arange(n),) for start, n in zip(starts, lengths, strict=False)]


def _place_keys(case, lengths, options):
    batch = len(lengths)
    if case.layout == "varlen" and not case.page_size:
        return _packed(lengths, case.tail)
    rows = torch.randperm(batch + 2)[:batch] if case.batch_idx else torch.arange(batch)
    pads = torch.randint(20, (batch,)) if case.leftpad else torch.zeros(batch, dtype=torch.long)
    slots = [pad + torch.arange(n) for pad, n in zip(pads, lengths, strict=True)]
    ends = pads + torch.tensor(lengths)
    if case.layout == "cache":
        options["cache_seqlens"] = (ends - case.append).int()
        options |= {"cache_batch_idx": rows.int()} if case.batch_idx else {}
        options |= {"cache_leftpad": pads.int()} if case.leftpad else {}
    shape = (batch + 2 * case.batch_idx, int(ends.max()) + 11 * (case.layout != "dense"))
    if not case.page_size:
        return shape, [(int(row), slot) for row, slot in zip(rows, slots, strict=True)]
    width = math.ceil(shape[1] / case.page_size)
    table = torch.randperm(shape[0] * width).view(-1, width)
    in_use = torch.zeros_like(table, dtype=torch.bool)
    for row, end in zip(rows, ends, strict=True):
        in_use[row, : math.ceil(end / case.page_size)] = True
    if case.freed_pages:
        for row, slot, pair in zip(rows, slots, case.lengths, strict=True):
            needed = oracle.visible(*pair, case.causal, case.window, case.chunk).any(0)
            needed[len(slot) - max(case.append, 1) :] = True
            in_use[row, : int(slot[needed].min()) // case.page_size if len(slot) else 0] = False
    options["block_table"] = table.where(in_use, -1).int()
    pages = [(table[row, s // case.page_size], s % case.page_size) for row, s in zip(rows, slots, strict=True)]
    return (table.numel(), case.page_size), pages


def _filled(shape, places, dtype):
    x = torch.full(shape, math.nan, dtype=dtype)
    for place in places:
        x[place] = torch.randn(x[place].shape).to(dtype)
    return x


def _add_keys(call, case, name, shape, dtype):
    x = _filled(shape, call.k_places, dtype)
    if case.descales:
        x = x.to(STORAGE["fp8"]).to(dtype)
    if not case.quantized:
        call.tensors[name], exact = x, x.double().clone()
        if case.append:
            newest = [_newest(place, case.append) for place in call.k_places]
            call.options[name[0]] = torch.stack([x[place] for place in newest])
            for place in newest:
                x[place] = math.nan
        return exact

    top = {"int8": 127, "int4": 7, "fp8": 448}[case.quantized]
    scale_shape = {"tensor": (), "head": (shape[-2], 1), "channel": shape[-2:], "token": (*shape[:-1], 1)}
    # Scales that every dtype holds exactly, since a vendor may need them in q's.
    scale = ((1.5 + torch.rand(scale_shape.get(case.granularity, shape))) / top).bfloat16().float()
    steps = (x.float() / scale).clamp(-top - (case.quantized != "fp8"), top)
    steps = steps.to(torch.float8_e4m3fn) if case.quantized == "fp8" else steps.nan_to_num(top).round()
    stored = steps
    if case.quantized == "int4":
        stored = sum((steps[..., j::8].long() & 15) << 4 * j for j in range(8))
    if case.granularity in ("token", "element"):
        scale = scale.masked_fill(x[..., :1].isnan(), math.nan)
    call.tensors[name], call.options[f"{name[0]}_scale"] = stored.to(STORAGE[case.quantized]), scale
    return steps.double() * scale.double()


def _add_rotary(call, case, dtype):
    """For causal calls and single queries, whose positions follow the first new slot."""
    angles = torch.rand(1024, case.head_dim // 4) * 7
    cos, sin, interleaved = angles.cos().to(dtype), angles.sin().to(dtype), case.rotary == "interleaved"
    call.options |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    call.queries = call.queries.clone()
    for first, q_place, k_place in zip(call.options["cache_seqlens"], call.q_places, call.k_places, strict=True):
        for x, place in (call.queries, q_place), (call.keys, _newest(k_place, case.append)):
            positions = first + torch.arange(len(x[place]))
            x[place] = oracle.rotated(x[place], cos[positions], sin[positions], interleaved).to(dtype).to(x.dtype)


def _newest(place, count):
    return tuple(i[-count:] if torch.is_tensor(i) else i for i in place)


def _add_sparsity(call, case, q_shape):
    (heads, heads_k), (block_q, block_k) = case.heads, case.block
    q_blocks = math.ceil(max(q for q, _ in case.lengths) / block_q)
    k_blocks = math.ceil(max(k for _, k in case.lengths) / block_k)
    count = {"q": heads if case.sparse == "mask" else heads_k, "kv": heads_k, "one": 1}[case.sparse_heads]
    if case.sparse == "mask":
        mask = torch.rand(1 if case.sparse_heads == "one" else len(case.lengths), count, q_blocks, k_blocks) < 0.55
        call.options |= {"block_mask": mask.to(torch.int8) * -3 if case.seed % 2 else mask, "block_size": case.block}
    else:
        # With -1 in any slot, repeats, future blocks, blocks past the end, and rows that select nothing.
        indices = torch.randint(-1, k_blocks + 1, (*q_shape, count, case.topk), dtype=torch.int32)
        indices[torch.rand(indices.shape[:-1]) < 0.1] = -1
        call.options |= {"block_indices": indices, "block_size": block_k}
    for b, (seqlen_q, seqlen_k) in enumerate(case.lengths):
        key_block = torch.arange(seqlen_k) // block_k
        if case.sparse == "mask":
            kept = mask[b % len(mask)][:, torch.arange(seqlen_q) // block_q][..., key_block]
        else:
            kept = (indices[call.q_places[b]][..., None] == key_block).any(-2).transpose(0, 1)
        call.masks[b] = call.masks[b] & kept.repeat_interleave(heads // count, 0)
