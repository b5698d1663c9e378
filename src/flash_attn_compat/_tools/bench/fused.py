"""Workloads for GPUs without flash-attn. Most are what PyTorch's fused attention does not take."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import use_backend
from ..._backends.triton import toolchain
from ...flash_attn_interface import flash_attn_func, flash_attn_with_kvcache
from . import peers
from .peers import Peer, flex_kernel, window_mask, with_gradients
from .shapes import Shape
from .timing import Call
from .workloads import TRAINING, Workload

FEATURES = ("softcap", "alibi", "window", "bias", "ranges")
_SOFTCAP = 50.0


def on_triton() -> AbstractContextManager[None]:
    """Even where flash-attn is installed. Without Triton, the rows time the route that a user would get."""
    return use_backend(None if toolchain.missing() else "triton")


def with_feature(shape: Shape, feature: str, training: bool = True) -> Workload:
    """Causal attention with one of FEATURES. The window is an eighth of the tokens, and so are the ranges."""
    q, k, v = shape.qkv(shape.batch, shape.tokens)
    dout = shape.random(*q.shape)
    slopes = torch.logspace(-8 / shape.heads, -8, shape.heads, base=2, device=shape.device)
    left = shape.tokens // 8 if feature in ("window", "ranges") else shape.tokens
    bias = shape.random(1, shape.heads, *[shape.tokens if feature == "bias" else 1] * 2)
    ends = torch.arange(1, shape.tokens + 1, dtype=torch.int32, device=shape.device)
    options: dict[str, dict[str, Any]] = {
        "softcap": {"softcap": _SOFTCAP},
        "alibi": {"alibi_slopes": slopes},
        "window": {"window_size": (left, 0)},
        "bias": {"attn_bias": bias},
        "ranges": {"key_ranges": torch.stack([(ends - 1 - left).clamp(min=0), ends], -1)[None]},
    }
    score_mods = {
        "softcap": lambda score, batch, head, query, key: _SOFTCAP * torch.tanh(score / _SOFTCAP),
        "alibi": lambda score, batch, head, query, key: score - slopes[head] * (query - key),
        "bias": lambda score, batch, head, query, key: score + bias[0, head, query, key],
    }

    def call_of(attention: Callable[..., Any]) -> Call:
        return with_gradients(attention, [q, k, v], dout) if training else partial(attention, q, k, v)

    def flex() -> Peer:
        attend = partial(flex_kernel(shape, window_mask(shape, left)), score_mod=score_mods.get(feature))
        return Peer(call_of(lambda *qkv: attend(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)))

    ours = call_of(partial(flash_attn_func, causal=True, **options[feature]))
    return Workload(ours, {"flex_attention": flex}, (TRAINING if training else 1) * shape.flops(shape.pairs(left)))


def full_pages(shape: Shape, page_size: int = 16, append: bool = False) -> Workload:
    """Decoding over shuffled pages. A copy of K moves as many bytes, so our speedup is our share of the bandwidth."""
    table = torch.randperm(shape.batch * -(-shape.tokens // page_size), dtype=torch.int32, device=shape.device)
    q = shape.random(shape.batch, 1, shape.heads, shape.head_dim)
    k, v = (shape.random(len(table), page_size, shape.heads_k, shape.head_dim) for _ in "kv")
    lengths = table.new_full((shape.batch,), shape.tokens)
    ours = partial(flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths, block_table=table.view(shape.batch, -1))
    if append:
        _, k_new, v_new = shape.qkv(shape.batch, 1)
        cos, sin = shape.random(2, shape.tokens, shape.head_dim // 2)
        ours = partial(ours, k_new, v_new, cos, sin, cache_seqlens=lengths - 1)
    return Workload(ours, {"a copy": lambda: Peer(k.clone, None)}, shape.flops(shape.pairs()), k.nbytes + v.nbytes)


def new_lengths(shape: Shape) -> Workload:
    """Each call is 50 prompts, of lengths that no recent call had. A kernel that plans for each shape stalls here."""
    inputs, lengths = shape.qkv(shape.batch, shape.tokens), range(shape.tokens // 4, shape.tokens)

    def call_of(attention: Callable[..., torch.Tensor]) -> Call:
        steps = count()

        def call() -> torch.Tensor:
            for _ in range(50):
                length = lengths[next(steps) * 61 % len(lengths)]
                out = attention(*(x[:, :length] for x in inputs))
            return out[:, : lengths.start]

        return call

    def sdpa(*tensors: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in tensors)
        return peers.sdpa_kernel(q, k, v, True).transpose(1, 2)

    def flash() -> Peer:
        return Peer(sdpa_kernel(SDPBackend.FLASH_ATTENTION)(call_of(sdpa)))

    return Workload(call_of(partial(flash_attn_func, causal=True)), {"SDPA's flash kernel": flash})
