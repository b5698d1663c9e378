"""For a shape: our call, its peers and the work that it does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ... import vllm
from ..._core.precision import matmul_precision
from ...flash_attn_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ...linear import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from ...quantization import dequantize_kv, quantize_kv
from . import peers
from .peers import Peer, with_gradients
from .shapes import Shape
from .timing import Call

TRAINING = 3.5  # a backward pass has five matrix products to the forward's two


class Workload(NamedTuple):
    ours: Call
    peers: dict[str, Callable[[], Peer]]  # built only when needed
    flops: float = 0  # of the visible pairs alone
    bytes_read: float = 0  # where memory is the limit
    layers: int = 1  # whose rounding errors add up


def dense(shape: Shape, function: Callable[..., Any] = flash_attn_func, requires_grad: bool = False) -> Workload:
    q, k, v = (x.requires_grad_(requires_grad) for x in shape.qkv(shape.batch, shape.tokens))
    ours = partial(function, causal=shape.causal)
    rivals: dict[str, Callable[[], Peer]] = {
        "SDPA": partial(peers.sdpa, q, k, v, shape.causal),
        "zentorch": partial(peers.zentorch, q, k, v, shape.causal),
        "vLLM": partial(peers.vllm, q, k, v, [shape.tokens] * shape.batch, shape.causal),
        "PACE": partial(peers.pace, q, k, v, [shape.tokens] * shape.batch),
        "our fp32": lambda: Peer(partial(matmul_precision("highest")(ours), q.float(), k.float(), v.float())),
    }
    return Workload(partial(ours, q, k, v), rivals, shape.flops(shape.pairs()))


def through_vllm(shape: Shape) -> Workload:
    """One sequence, through vLLM's signature."""
    workload = dense(shape)
    q, k, v = (x[0] for x in cast(partial[Tensor], workload.ours).args)
    cu_seqlens_q, cu_seqlens_k = (torch.tensor([0, len(x)], dtype=torch.int32) for x in (q, k))
    packing = len(q), cu_seqlens_q, len(k), cu_seqlens_k
    return workload._replace(ours=partial(vllm.flash_attn_varlen_func, q, k, v, *packing, causal=shape.causal))


def new_length(shape: Shape) -> Workload:
    """A cache that is longer at every call, as in generation. A window keeps the work and the result the same."""
    lengths = range(shape.tokens + 1, shape.tokens + (2**8 if shape.quick else 2**16))
    q, k, v = shape.qkv(1, lengths.stop)

    def over(lengths: Sequence[int]) -> Call:
        starts = cycle([-length for length in lengths])

        def call() -> Any:
            start = next(starts)
            return flash_attn_func(q, k[:, start:], v[:, start:], causal=True, window_size=(shape.tokens - 1, 0))

        return call

    return Workload(over(lengths), {"a repeated length": lambda: Peer(over(lengths[:1]))})


def train(shape: Shape, left: int = -1) -> Workload:
    q, k, v = shape.qkv(shape.batch, shape.tokens)
    dout = shape.random(*q.shape)
    ours = with_gradients(partial(flash_attn_func, causal=shape.causal, window_size=(left, -1)), [q, k, v], dout)
    flops = TRAINING * shape.flops(shape.pairs(left))
    return Workload(ours, {"SDPA": partial(peers.sdpa_training, q, k, v, dout, shape.causal)}, flops)


def window(shape: Shape) -> Workload:
    left = 32 if shape.quick else 512
    q, k, v = shape.qkv(shape.batch, shape.tokens)
    ours = partial(flash_attn_func, q, k, v, causal=True, window_size=(left, 0))
    rivals: dict[str, Callable[[], Peer]] = {
        "flex_attention": partial(peers.flex_window, shape, q, k, v, left),
        "vLLM": partial(peers.vllm, q, k, v, [shape.tokens] * shape.batch, True, left),
    }
    return Workload(ours, rivals, shape.flops(shape.pairs(left)))


def varlen(shape: Shape) -> Workload:
    lengths = shape.ragged_lengths()
    offsets = [0, *accumulate(lengths)]
    q, k, v = shape.qkv(offsets[-1])
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=shape.device)
    packing = cu_seqlens, cu_seqlens, shape.tokens, shape.tokens
    rivals: dict[str, Callable[[], Peer]] = {
        "SDPA loop": partial(peers.loop, "torch", q, k, v, offsets, shape.causal),
        "zentorch loop": partial(peers.loop, "zentorch", q, k, v, offsets, shape.causal),
        "vLLM": partial(peers.vllm, q, k, v, lengths, shape.causal),
        "PACE": partial(peers.pace, q, k, v, lengths),
    }
    flops = shape.flops(sum(replace(shape, tokens=length, batch=1).pairs() for length in lengths))
    return Workload(partial(flash_attn_varlen_func, q, k, v, *packing, causal=shape.causal), rivals, flops)


def decode(shape: Shape, storage: str | None = None, page_size: int = 16, shortest: float = 0.25) -> Workload:
    """Lengths are spaced evenly down to a share of the longest, and the pages are shuffled."""
    lengths = torch.linspace(shape.tokens, shape.tokens * shortest, shape.batch).flip(0).ceil().int()
    counts, sizes = (-(-lengths // page_size)).tolist(), lengths.tolist()
    rows = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True).to(shape.device)
    table[1:, : shape.shared // page_size] = table[0, : shape.shared // page_size]
    q = shape.random(shape.batch, shape.queries or 1, shape.heads, shape.head_dim)
    k, v = (shape.random(sum(counts), page_size, shape.heads_k, shape.head_dim) for _ in "kv")
    attend = partial(flash_attn_with_kvcache, q, cache_seqlens=lengths.to(shape.device), block_table=table, causal=True)
    flops = shape.flops(sum(replace(shape, tokens=length, batch=1).pairs() for length in sizes))

    def end_to_end(pages: Tensor) -> Tensor:
        return pages[table].flatten(1, 2)[torch.arange(table.shape[1] * page_size) < lengths[:, None]]

    if storage is None:
        rivals: dict[str, Callable[[], Peer]] = {
            "gather + SDPA": partial(peers.gather_sdpa, q, k, v, table, sizes),
            "vLLM": lambda: peers.vllm(q, end_to_end(k), end_to_end(v), sizes, True, shared=shape.shared),
            "PACE": lambda: peers.pace(q, end_to_end(k), end_to_end(v), sizes),
        }
        return Workload(partial(attend, k, v), rivals, flops, k.nbytes + v.nbytes)

    (k, k_scale), (v, v_scale) = quantize_kv(k, storage), quantize_kv(v, storage)

    def unquantized() -> Peer:
        return Peer(partial(attend, dequantize_kv(k, k_scale, q.dtype), dequantize_kv(v, v_scale, q.dtype)))

    ours = partial(attend, k, v, k_scale=k_scale, v_scale=v_scale)
    return Workload(ours, {"our bf16": unquantized}, flops, sum(x.nbytes for x in (k, v, k_scale, v_scale)))


def top_k(shape: Shape, training: bool = False) -> Workload:
    """Each token selects its own block and random earlier ones."""
    count, size = (4, 32) if shape.quick else (16, 64)
    q, k, v = shape.qkv(1, shape.tokens)
    tokens = torch.arange(shape.tokens, device=shape.device)[None, :, None, None]
    blocks = torch.arange(max(count, -(-shape.tokens // size)), device=shape.device)
    ranks = torch.rand(1, shape.tokens, shape.heads_k, len(blocks), device=shape.device) + (blocks == tokens // size)
    best = ranks.masked_fill_(blocks > tokens // size, -1).topk(count)
    indices = best.indices.where(best.values >= 0, -1).int()
    seen = (tokens + 1 - indices * size).clamp(max=size).where(indices >= 0, 0)
    flops = shape.flops(int(seen.sum()) / shape.heads_k)
    attend = partial(flash_attn_func, causal=True, block_indices=indices, block_size=size)
    if not training:
        gather = partial(peers.gather_matmul, q, k, v, indices, size)
        return Workload(partial(attend, q, k, v), {"gather + matmul": gather}, flops)
    dout = shape.random(*q.shape)
    rivals: dict[str, Callable[[], Peer]] = {
        "fla.ops.nsa": partial(peers.fla_nsa, q, k, v, dout, indices, size),
        "dense": lambda: Peer(with_gradients(partial(flash_attn_func, causal=True), [q, k, v], dout), None),
    }
    return Workload(with_gradients(attend, [q, k, v], dout), rivals, TRAINING * flops)


def block_mask(shape: Shape) -> Workload:
    """Each row of tiles keeps a random one in eight."""
    tile = 128
    q, k, v = shape.qkv(1, shape.tokens)
    sizes = (shape.tokens - torch.arange(0, shape.tokens, tile, device=shape.device)).clamp(max=tile)
    mask = torch.rand(1, shape.heads, len(sizes), len(sizes), device=shape.device).argsort(-1) < max(1, len(sizes) // 8)
    rivals: dict[str, Callable[[], Peer]] = {
        "flex_attention": partial(peers.flex_tiles, shape, q, k, v, mask, tile),
        "dense": lambda: Peer(partial(flash_attn_func, q, k, v), None),
    }
    flops = shape.flops(int((mask * sizes * sizes[:, None]).sum()) / shape.heads)
    return Workload(partial(flash_attn_func, q, k, v, block_mask=mask, block_size=tile), rivals, flops)


def delta_rule(shape: Shape, step: bool = False, training: bool = False) -> Workload:
    """As Qwen3-Next calls it. A step goes on from a state."""
    q, k, v = (shape.random(shape.batch, shape.tokens, shape.heads, shape.head_dim) for _ in "qkv")
    g, beta = -0.2 * torch.rand(v.shape[:3], device=shape.device), shape.random(*v.shape[:3]).sigmoid()
    state = torch.randn(shape.batch, shape.heads, shape.head_dim, shape.head_dim, device=shape.device)
    dout = shape.random(*v.shape) if training else None
    options = {"initial_state": state if step else None, "output_final_state": not training}

    def call_of(rule: Callable[..., Any]) -> Call:
        def apply(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
            return rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **options)

        if dout is None:
            return partial(apply, q, k, v, g, beta)
        return with_gradients(lambda *inputs: apply(*inputs)[0], [q, k, v, g, beta], dout)

    def peer() -> Peer:
        return Peer(call_of(peers.transformers_delta_rule("recurrent" if step else "chunk")))

    ours = call_of(fused_recurrent_gated_delta_rule if step else chunk_gated_delta_rule)
    flops = 6 * shape.tokens * state.numel()  # the state is read by k and by q, and written once
    return Workload(ours, {"transformers": peer}, flops * (3 if training else 1), state.nbytes * step)
