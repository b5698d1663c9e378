"""On CUDA: our call beside the flash-attn function that it is routed to."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ... import explain
from ..._core.real_flash_attn import import_real
from .peers import Peer
from .shapes import Shape
from .timing import Call, tensors_of
from .workloads import Workload

_MODULES = {"FA2": "flash_attn", "FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}
_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def beside_flash_attn(build: Callable[[Shape], Workload], shape: Shape, graphed: bool) -> Workload:
    workload = build(shape)
    prepare = _captured if graphed else lambda call: call

    def peer() -> Peer:
        return Peer(prepare(direct_call(workload.ours)), lambda result: tensors_of(result)[0])

    return workload._replace(ours=prepare(workload.ours), peers={"flash-attn": peer})


def direct_call(ours: Any) -> Call:
    """`ours` is a partial of one of our FA2 functions."""
    route = explain(ours)
    if route.backend != "flash_attn":
        raise LookupError("; ".join(route.declined["flash_attn"]))
    generation = re.findall(r"FA\d", str(route))[0]
    name, options = ours.func.__name__, ours.keywords | dict(zip(_PACKING, ours.args[3:], strict=False))
    if generation != "FA2" and "block_table" in options:
        options["page_table"] = options.pop("block_table")
    if generation == "FA4" and "cache_seqlens" in options:
        name, options["seqused_k"] = "flash_attn_varlen_func", options.pop("cache_seqlens")
    return partial(getattr(import_real(_MODULES[generation]), name), *ours.args[:3], **options)


def _captured(call: Call) -> Call:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay(inputs: Call = call) -> Any:  # the default keeps alive the tensors that the graph reads
        graph.replay()
        return result

    return replay
