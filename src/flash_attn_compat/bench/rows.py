"""The workloads at their published sizes, with their targets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from . import workloads
from .routed import beside_flash_attn
from .shapes import Shape
from .workloads import Workload

_LEAST_LEAD = 1.1
_NO_TARGET = 0.0
OVERHEAD_MICROSECONDS = 15  # that routing may add to a call of a vendor's kernel


class Row(NamedTuple):
    name: str
    build: Callable[[Shape], Workload]
    shape: Shape
    speedups: dict[str, float]  # over each peer: on Zen 5, or on an H100
    everywhere: bool = False  # whether the speedups hold on every processor
    extra_microseconds: float | None = None  # a target in place of the speedups
    peak_share: float | None = None
    bandwidth_share: float | None = None
    grows: bool = True  # whether more tokens are the same workload, only larger

    def target(self, peer: str, targets: str) -> float | None:
        """Other processors must lead every peer, and keep half of the lead over any but plain SDPA."""
        speedup = self.speedups[peer]
        if self.everywhere or targets == "Zen 5" or self.shape.device != "cpu":
            return speedup or None
        return _LEAST_LEAD if peer == "SDPA" else max(_LEAST_LEAD, speedup / 2)


_PREFILL = Shape(4096, 16, 4, 128)
_DECODE = Shape(4096, 32, 8, 128, batch=16)
_TINY = Shape(128, 9, 3, 64, dtype=torch.float32)

CPU_ROWS = [
    Row("prefill", workloads.dense, _PREFILL, {"SDPA": 4, "zentorch": 1.25}, peak_share=0.7),
    Row(
        "prefill-fp32", workloads.dense, replace(_PREFILL, dtype=torch.float32), {"SDPA": 2.5, "zentorch": _NO_TARGET},
        peak_share=0.7,
    ),
    Row("prefill-fp16", workloads.dense, replace(_PREFILL, dtype=torch.float16), {"our fp32": 1}, everywhere=True),
    Row("encoder", workloads.dense, Shape(512, 12, 12, 64, batch=8, causal=False), {"SDPA": 3.5, "zentorch": 1.25}),
    Row("window", workloads.window, Shape(8192, 8, 2, 128), {"flex_attention": 4.7}),
    Row("varlen", workloads.varlen, Shape(1024, 16, 4, 64, batch=64), {"SDPA loop": 4.7, "zentorch loop": _NO_TARGET}),
    Row("decode", workloads.decode, _DECODE, {"gather + SDPA": 30}, bandwidth_share=0.5),
    *(
        Row(f"decode-{storage}", partial(workloads.decode, storage=storage), _DECODE, {"our bf16": 1.3})
        for storage in ("int8", "int4")
    ),
    Row("train", workloads.train, Shape(2048, 8, 2, 64, batch=2), {"SDPA": 2.5}),
    Row("top-k", workloads.top_k, Shape(8192, 16, 1, 128), {"gather + matmul": 5}),
    Row("block-mask", workloads.block_mask, Shape(8192, 8, 8, 128), {"flex_attention": 4}),
    Row("delta-rule", workloads.delta_rule, Shape(4096, 16, 16, 128), {"transformers": 4}),
    Row(
        "delta-rule-decode", partial(workloads.delta_rule, step=True), Shape(1, 16, 16, 128, batch=16),
        {"transformers": 4}, everywhere=True, grows=False,
    ),
    *(
        Row(name, partial(workloads.tiny, dialect=dialect), _TINY, {"SDPA": 1 / 1.6}, everywhere=True, grows=False)
        for name, dialect in (("tiny", "fa2"), ("tiny-fa3", "fa3"), ("tiny-vllm", "vllm"))
    ),
]  # fmt: skip

# Small, so that the host's share of a call shows.
_ROUTED: dict[str, tuple[Callable[[Shape], Workload], Shape]] = {
    "dense": (workloads.dense, Shape(512, 16, 4, 128, device="cuda")),
    "varlen": (workloads.varlen, Shape(512, 16, 4, 64, batch=8, device="cuda")),
    "decode": (partial(workloads.decode, page_size=256), Shape(1024, 32, 8, 128, batch=4, device="cuda")),
}
CUDA_ROWS = [
    *(
        Row(
            f"cuda-{name}{suffix}", partial(beside_flash_attn, build, graphed=bool(suffix)), shape,
            {"flash-attn": _NO_TARGET}, extra_microseconds=extra, grows=False,
        )
        for name, (build, shape) in _ROUTED.items()
        for suffix, extra in (("", OVERHEAD_MICROSECONDS), ("-graph", 0))
    ),
    Row(
        "cuda-top-k", partial(workloads.top_k, training=True), Shape(32768, 64, 4, 128, device="cuda"),
        {"fla.ops.nsa": 1.2, "dense": 4},
    ),
    Row(
        "cuda-block-mask", workloads.block_mask, Shape(32768, 32, 32, 128, device="cuda"),
        {"flex_attention": 1.1, "dense": 6},
    ),
]  # fmt: skip

ROWS = {row.name: row for row in CPU_ROWS + CUDA_ROWS}

# The memory rule: on every backend, this windowed forward and backward pass adds less than the limit.
MEMORY_WORKLOAD = partial(workloads.train, left=512)
MEMORY_SHAPE = Shape(32768, 1, 1, 32)
MEMORY_LIMIT_MB = 400
