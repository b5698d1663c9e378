"""Workloads with a bias, a mask, key ranges, a tree or selected tokens. The peers get one additive mask instead."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...flash_attn_interface import flash_attn_func
from .peers import Peer, with_gradients
from .shapes import Shape
from .workloads import TRAINING, Workload


def bias(shape: Shape, training: bool = False) -> Workload:
    q, k, v = shape.qkv(shape.batch, shape.tokens)
    attn_bias = shape.random(1, shape.heads, shape.tokens, shape.tokens)
    flops = shape.flops(shape.pairs())
    if not training:
        return Workload(partial(flash_attn_func, q, k, v, attn_bias=attn_bias), _peers(q, k, v, attn_bias), flops)

    def step(attention: Callable[..., Tensor]) -> Callable[[], object]:
        return with_gradients(attention, [q, k, v, attn_bias], dout)

    dout = shape.random(*q.shape)
    ours = step(lambda q, k, v, x: flash_attn_func(q, k, v, attn_bias=x))
    theirs = step(lambda q, k, v, x: _sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), x).transpose(1, 2))
    return Workload(ours, {"SDPA": lambda: Peer(theirs)}, TRAINING * flops)


def random_mask(shape: Shape) -> Workload:
    seen = torch.rand(1, shape.heads, shape.tokens, shape.tokens, device=shape.device) < 0.5
    return _masked(shape, seen, attn_mask=seen)._replace(flops=shape.flops(shape.pairs()))


def spans(shape: Shape) -> Workload:
    """Causal text, in which every other span of tokens sees all of itself, as an image's do."""
    size, token = 32 if shape.quick else 256, torch.arange(shape.tokens, device=shape.device)
    ends = torch.where(token // size % 2 == 1, (token // size + 1) * size, token + 1).clamp(max=shape.tokens)
    return _masked(shape, token < ends[:, None], key_ranges=F.pad(ends[None, :, None], (1, 0)))


def tree(shape: Shape) -> Workload:
    """A binary tree of guesses. Each sees the context, its ancestors and itself."""
    assert shape.queries
    node = torch.arange(1, shape.queries + 1, device=shape.device)
    ancestors = torch.stack([node[:, None] >> level == node for level in range(shape.queries.bit_length())]).any(0)
    return _masked(shape, F.pad(ancestors, (shape.tokens - shape.queries, 0), value=True), tree_mask=ancestors[None])


def token_top_k(shape: Shape) -> Workload:
    """Each query sees a random key in eight."""
    chosen = torch.rand(shape.tokens, shape.tokens, device=shape.device).topk(shape.tokens // 8).indices
    seen = torch.zeros(shape.tokens, shape.tokens, dtype=torch.bool, device=shape.device).scatter_(1, chosen, True)
    return _masked(shape, seen, block_indices=chosen.int()[None, :, None], block_size=1)


def _masked(shape: Shape, seen: Tensor, **options: Any) -> Workload:
    q, k, v = shape.qkv(shape.batch, shape.tokens)
    additive = q.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)[(None,) * (4 - seen.dim())]
    flops = shape.flops(shape.batch * int(seen.sum()))
    return Workload(partial(flash_attn_func, q, k, v, **options), _peers(q, k, v, additive), flops)


def _peers(q: Tensor, k: Tensor, v: Tensor, additive: Tensor) -> dict[str, Callable[[], Peer]]:
    def peer(kernel: Callable[..., Tensor]) -> Peer:
        heads_first = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        return Peer(partial(kernel, *heads_first, additive), lambda out: out.transpose(1, 2))

    return {
        "SDPA": partial(peer, _sdpa),
        "zentorch": partial(peer, _zentorch),
        "our dense call": lambda: Peer(partial(flash_attn_func, q, k, v), None),
    }


def _sdpa(q: Tensor, k: Tensor, v: Tensor, additive: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, additive, enable_gqa=True)


def _zentorch(q: Tensor, k: Tensor, v: Tensor, additive: Tensor) -> Tensor:
    import_module("zentorch")
    return torch.ops.zentorch.zentorch_sdpa(q, k, v, 0.0, False, attn_mask=additive)[0]
