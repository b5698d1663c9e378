"""For a shape: our call, its peers and the work that it does."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import fa3, vllm
from ..flash_attn_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ..linear import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from ..quantization import dequantize_kv, quantize_kv
from . import peers
from .peers import Peer, with_gradients
from .shapes import Shape
from .timing import Call

_TRAINING = 3.5  # a backward pass has five matrix products to the forward's two


class Workload(NamedTuple):
    ours: Call
    peers: dict[str, Callable[[], Peer]]  # built only when needed
    flops: float  # of the visible pairs alone
    bytes_read: float = 0  # where memory is the limit


def dense(shape: Shape) -> Workload:
    q, k, v = shape.qkv(shape.batch, shape.tokens)
    rivals: dict[str, Callable[[], Peer]] = {
        "SDPA": partial(peers.sdpa, q, k, v, shape.causal),
        "zentorch": partial(peers.zentorch, q, k, v, shape.causal),
        "our fp32": lambda: Peer(partial(flash_attn_func, q.float(), k.float(), v.float(), causal=shape.causal)),
    }
    flops = shape.flops(shape.batch * _pairs(shape.tokens, shape.causal))
    return Workload(partial(flash_attn_func, q, k, v, causal=shape.causal), rivals, flops)


def train(shape: Shape, left: int = -1) -> Workload:
    q, k, v = shape.qkv(shape.batch, shape.tokens)
    dout = shape.random(*q.shape)
    ours = with_gradients(partial(flash_attn_func, causal=shape.causal, window_size=(left, -1)), [q, k, v], dout)
    flops = _TRAINING * shape.flops(shape.batch * _pairs(shape.tokens, shape.causal, left))
    return Workload(ours, {"SDPA": partial(peers.sdpa_training, q, k, v, dout, shape.causal)}, flops)


def window(shape: Shape) -> Workload:
    left = 32 if shape.quick else 512
    q, k, v = shape.qkv(shape.batch, shape.tokens)
    ours = partial(flash_attn_func, q, k, v, causal=True, window_size=(left, 0))
    flops = shape.flops(shape.batch * _pairs(shape.tokens, True, left))
    return Workload(ours, {"flex_attention": partial(peers.flex_window, shape, q, k, v, left)}, flops)


def varlen(shape: Shape) -> Workload:
    """Lengths are spaced logarithmically, from a 64th of the longest."""
    lengths = [max(1, round(shape.tokens * share)) for share in torch.logspace(-6, 0, shape.batch, base=2).tolist()]
    offsets = [0, *accumulate(lengths)]
    q, k, v = shape.qkv(offsets[-1])
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=shape.device)
    packing = cu_seqlens, cu_seqlens, shape.tokens, shape.tokens
    rivals: dict[str, Callable[[], Peer]] = {
        "SDPA loop": partial(peers.loop, "torch", q, k, v, offsets, shape.causal),
        "zentorch loop": partial(peers.loop, "zentorch", q, k, v, offsets, shape.causal),
    }
    flops = shape.flops(sum(_pairs(length, shape.causal) for length in lengths))
    return Workload(partial(flash_attn_varlen_func, q, k, v, *packing, causal=shape.causal), rivals, flops)


def decode(shape: Shape, storage: str | None = None, page_size: int = 16) -> Workload:
    """Lengths are spaced evenly from a quarter of the longest, and the pages are shuffled."""
    lengths = torch.linspace(shape.tokens / 4, shape.tokens, shape.batch).ceil().int()
    counts = (-(-lengths // page_size)).tolist()
    rows = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True).to(shape.device)
    q = shape.random(shape.batch, 1, shape.heads, shape.head_dim)
    k, v = (shape.random(sum(counts), page_size, shape.heads_k, shape.head_dim) for _ in "kv")
    attend = partial(flash_attn_with_kvcache, q, cache_seqlens=lengths.to(shape.device), block_table=table)
    flops = shape.flops(int(lengths.sum()))
    if storage is None:
        gather = partial(peers.gather_sdpa, q, k, v, table, lengths.tolist())
        return Workload(partial(attend, k, v), {"gather + SDPA": gather}, flops, k.nbytes + v.nbytes)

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
    return Workload(with_gradients(attend, [q, k, v], dout), rivals, _TRAINING * flops)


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


def delta_rule(shape: Shape, step: bool = False) -> Workload:
    """As Qwen3-Next calls it. A step goes on from a state."""
    q, k = (shape.random(shape.batch, shape.tokens, shape.heads_k, shape.head_dim) for _ in "qk")
    v = shape.random(shape.batch, shape.tokens, shape.heads, shape.head_dim)
    state = torch.randn(shape.batch, shape.heads, shape.head_dim, shape.head_dim, device=shape.device)
    options: dict[str, Any] = {
        "g": -0.2 * torch.rand(v.shape[:3], device=shape.device),
        "beta": shape.random(*v.shape[:3]).sigmoid(),
        "initial_state": state if step else None,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }
    ours: Any = fused_recurrent_gated_delta_rule if step else chunk_gated_delta_rule
    fallback = f"torch_{'recurrent' if step else 'chunk'}_gated_delta_rule"
    peer = partial(peers.transformers_delta_rule, fallback, q, k, v, **options)
    flops = 6 * shape.tokens * state.numel()  # the state is read by k and by q, and written once
    return Workload(partial(ours, q, k, v, **options), {"transformers": peer}, flops, state.nbytes * step)


def tiny(shape: Shape, dialect: str = "fa2") -> Workload:
    q, k, v = shape.qkv(1, shape.tokens)
    q = q[:, :1].clone()
    ours: Callable[[], Tensor] = partial(fa3.flash_attn_func if dialect == "fa3" else flash_attn_func, q, k, v)
    if dialect == "vllm":
        cu_seqlens_q, cu_seqlens_k = (torch.tensor([0, n], dtype=torch.int32) for n in (1, shape.tokens))
        ours = partial(vllm.flash_attn_varlen_func, q[0], k[0], v[0], 1, cu_seqlens_q, shape.tokens, cu_seqlens_k)
    return Workload(ours, {"SDPA": partial(peers.sdpa, q, k, v, False)}, shape.flops(shape.tokens))


def _pairs(tokens: int, causal: bool, left: int = -1) -> int:
    if not causal:
        return tokens * tokens
    width = tokens if left < 0 else min(tokens, left + 1)
    return width * tokens - width * (width - 1) // 2
