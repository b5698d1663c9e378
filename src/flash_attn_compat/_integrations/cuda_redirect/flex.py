"""Training through `flex_attention` with a `score_mod`, which PyTorch refuses on a CPU.

Its unfused implementation has a backward pass for any device. Inductor has none for the CPU, so a compiled graph that
needs one runs as it was traced.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .callers import Function


def unfused_in_training(real: Function) -> Function:
    """Wraps the call that hands a traced graph to Inductor."""

    def compile_graph(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        calls = (node for module in modules_of(graph) for node in module.graph.nodes if _is_flex_attention(node))
        if not any(map(_needs_gradient, calls)):
            return real(self, graph, *args, **kwargs)
        return unfused(graph)

    return compile_graph


def modules_of(graph: Any) -> list[Any]:
    return [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]


def unfused(graph: Any) -> Any:
    """The graph as it was traced."""
    for module in modules_of(graph):
        for node in filter(_is_flex_attention, module.graph.nodes):
            node.target = _within_blocks
        module.recompile()
    return graph.forward


def _is_flex_attention(node: Any) -> bool:
    return node.op == "call_function" and node.target is getattr(torch.ops.higher_order, "flex_attention", None)


def _needs_gradient(call: Any) -> bool:
    """The output also knows of the tensors that `score_mod` captures, but older releases never mark it."""
    inputs = (x.meta["example_value"] for x in call.args[:3])
    return any(x.requires_grad for x in (*inputs, call.meta["example_value"][0]))


def _within_blocks(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Function, block_mask: Any, scale: float, options: Any,
    score_buffers: Any = (), mask_buffers: Any = (),
) -> Any:  # fmt: skip
    """A compiled kernel visits only the blocks that the mask lists. The unfused one asks `mask_mod` alone."""
    from ..._core.mirror.fa4_masks import listed  # this file may load as part of the package's own import of torch

    _, _, counts, indices, full_counts, full_indices, *_, block_q, block_k, mask_mod = block_mask
    shape, blocks = (*q.shape[:2], -1, -1), max(k.shape[2] // block_k + 1, indices.shape[-1])
    partial, full = (
        listed(*x, indices, blocks).expand(shape) for x in ((counts, indices), (full_counts, full_indices))
    )

    def visible(b: Tensor, h: Tensor, row: Tensor, column: Tensor, partial: Tensor, full: Tensor, *buffers: Any) -> Any:
        block = b, h, row // block_q, column // block_k
        return full[block] | (partial[block] & mask_mod(b, h, row, column, *buffers))

    mask, buffers = (*block_mask[:-1], visible), (partial, full, *mask_buffers)
    out, *stats = torch.ops.higher_order.flex_attention(
        q, k, v, score_mod, mask, scale, options, score_buffers, buffers
    )
    if options.get("BACKEND") == "FLASH":  # that kernel's log-sum-exp is in base e, and the others' in base 2
        stats = [x * math.log(2) for x in stats]
    return out, *stats
