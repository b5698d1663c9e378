"""Every row of the benchmark. To add one, write a function from a Shape to a Workload, and list it here."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ... import fa3, use_backend
from ..._core.precision import matmul_precision
from . import fused, layers, masks, models, redirected, workloads
from .routed import beside_flash_attn
from .shapes import Shape
from .sweep import SERVING_SHAPES, SHAPES
from .workloads import Workload, decode, delta_rule, dense


class Row(NamedTuple):
    name: str
    build: Callable[[Shape], Workload]
    shape: Shape
    peers: tuple[str, ...]  # among the workload's
    about: str = "{shape}"  # the workload in words, as a format string
    grows: bool = True  # whether more tokens are the same workload, only larger
    weighs_memory: bool = False  # whether to compare peak memory as well as time
    table: str = "kernels"
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # in force for us and for the peers
    arithmetic: torch.dtype | None = None  # the precision that the setting allows, if lower than the inputs'


_DENSE_PEERS = ("SDPA", "zentorch", "vLLM")
_VARLEN_PEERS = ("SDPA loop", "zentorch loop", "vLLM", "PACE")
_DECODE_PEERS = ("gather + SDPA", "vLLM", "PACE")
_PREFILL = Shape(4096, 16, 4, 128)
_PREFILL_FP32 = replace(_PREFILL, dtype=torch.float32)
_DECODE = Shape(4096, 32, 8, 128, batch=16, queries=1)
_TINY = Shape(128, 9, 3, 64, dtype=torch.float32, queries=1)
_MEDIUM = partial(matmul_precision, "medium")
_BIASED = Shape(1024, 12, 12, 64, batch=2, causal=False)

_tiny = partial(Row, shape=_TINY, peers=("SDPA",), grows=False)
_autocast = partial(_tiny, setting=partial(torch.autocast, "cpu", torch.bfloat16), arithmetic=torch.bfloat16)
_medium = partial(Row, setting=_MEDIUM, arithmetic=torch.bfloat16)
_masked = partial(Row, peers=("SDPA", "zentorch"), grows=False)  # the inputs are quadratic in the tokens
_delta_rule = partial(Row, peers=("transformers",))
_layer = partial(Row, peers=(layers.PEER,), about=layers.ABOUT, grows=False, weighs_memory=True)

CPU_ROWS = [
    Row("prefill", dense, _PREFILL, (*_DENSE_PEERS, "PACE"), "{shape}, causal"),
    Row("prefill-fp32", dense, _PREFILL_FP32, _DENSE_PEERS, "{shape}, causal"),
    Row("prefill-fp16", dense, replace(_PREFILL, dtype=torch.float16), _DENSE_PEERS, "{shape}, causal"),
    _medium("prefill-medium", dense, _PREFILL_FP32, ("our fp32", "SDPA"), '{shape}, causal, precision "medium"'),
    Row("encoder", dense, Shape(512, 12, 12, 64, batch=8, causal=False), _DENSE_PEERS),
    Row("window", workloads.window, Shape(8192, 8, 2, 128), ("flex_attention", "vLLM"), "{shape}, a window of 512"),
    Row("varlen", workloads.varlen, Shape(1024, 16, 4, 64, batch=64), _VARLEN_PEERS, "{shape}, causal, ragged"),
    Row("decode", decode, _DECODE, _DECODE_PEERS, "{shape}, ragged, pages of 16"),
    Row("decode-int8", partial(decode, storage="int8"), _DECODE, ("our bf16",), "{shape}, int8 cache"),
    Row("decode-int4", partial(decode, storage="int4"), _DECODE, ("our bf16",), "{shape}, int4 cache"),
    Row("train", workloads.train, Shape(2048, 8, 2, 64, batch=2), ("SDPA",), "{shape}, causal, with backward"),
    Row("top-k", workloads.top_k, Shape(8192, 16, 1, 128), ("gather + matmul",), "{shape}, 16 blocks of 64"),
    Row("block-mask", workloads.block_mask, Shape(8192, 8, 8, 128), ("flex_attention",), "{shape}, 1 tile in 8"),
    _masked("bias", masks.bias, _BIASED, about="{shape}, a bias for each head"),
    _masked("mask", masks.random_mask, _BIASED, about="{shape}, a random mask for each head"),
    _masked(
        "bias-train", partial(masks.bias, training=True), _BIASED, peers=("SDPA",), about="{shape}, the bias's gradient"
    ),
    _masked("spans", masks.spans, Shape(4096, 8, 4, 128), about="{shape}, causal, spans of 256"),
    _masked("tree", masks.tree, Shape(2079, 32, 8, 128, queries=31), about="{shape}, a tree"),
    _masked(
        "token-top-k",
        masks.token_top_k,
        Shape(4096, 16, 1, 128),
        peers=("SDPA", "our dense call"),
        about="{shape}, 1 key in 8",
    ),
    _delta_rule("delta-rule", delta_rule, Shape(4096, 16, 16, 128)),
    _delta_rule(
        "delta-rule-train", partial(delta_rule, training=True), Shape(2048, 8, 8, 128), about="{shape}, with backward"
    ),
    _delta_rule("delta-rule-decode", partial(delta_rule, step=True), Shape(1, 16, 16, 128, batch=16), grows=False),
    _layer("layer-norm", partial(layers.norm, rms=False), Shape(2048, 32, 32, 64)),
    _layer("rms-norm", partial(layers.norm, rms=True), Shape(2048, 32, 32, 64)),
    _layer("rotary", layers.rotary, Shape(4096, 16, 16, 128)),
    _layer("cross-entropy", layers.loss, Shape(512, 250, 250, 128)),
    _tiny("tiny", dense),
    _tiny("tiny-fa3", partial(dense, function=fa3.flash_attn_func), about="{shape}, FA3's signature"),
    _tiny("tiny-vllm", workloads.through_vllm, about="{shape}, vLLM's signature"),
    _autocast("tiny-autocast", dense, about="{shape}, autocast"),
    _autocast("tiny-grad", partial(dense, requires_grad=True), about="{shape}, autocast, requiring gradients"),
    _tiny("tiny-new-length", workloads.new_length, peers=("a repeated length",), about="{shape}, never-seen lengths"),
]

# Small, so that the host's share of a call shows.
_ROUTED: dict[str, tuple[Callable[[Shape], Workload], Shape]] = {
    "dense": (dense, Shape(512, 16, 4, 128, device="cuda")),
    "varlen": (workloads.varlen, Shape(512, 16, 4, 64, batch=8, device="cuda")),
    "decode": (partial(decode, page_size=256), Shape(1024, 32, 8, 128, batch=4, queries=1, device="cuda")),
}
CUDA_ROWS = [
    *(
        Row(
            f"cuda-{name}{suffix}",
            partial(beside_flash_attn, build, graphed=bool(suffix)),
            shape,
            ("flash-attn",),
            grows=False,
        )
        for name, (build, shape) in _ROUTED.items()
        for suffix in ("", "-graph")
    ),
    Row(
        "cuda-sdpa",
        dense,
        Shape(8192, 32, 8, 128, device="cuda"),
        ("SDPA",),
        "{shape}, causal, without flash-attn",
        setting=partial(use_backend, "torch"),
    ),
    *(
        Row(
            f"cuda-{feature}",
            partial(fused.with_feature, feature=feature),
            Shape(8192, 32, 8, 128, device="cuda"),
            ("flex_attention",),
            f"{{shape}}, causal, {feature}, with backward",
            setting=fused.on_triton,
        )
        for feature in fused.FEATURES
    ),
    *(
        Row(
            f"cuda-{name}",
            partial(fused.full_pages, append=bool(more)),
            Shape(4096, 32, 8, 128, batch=32, queries=1, device="cuda"),
            ("a copy",),
            f"{{shape}}, pages of 16{more}",
            setting=fused.on_triton,
        )
        for name, more in (("pages", ""), ("append", ", with an append and rotary"))
    ),
    Row(
        "cuda-new-lengths",
        fused.new_lengths,
        Shape(4096, 32, 8, 128, device="cuda"),
        ("SDPA's flash kernel",),
        "{shape}, causal, 50 new lengths",
    ),
    Row(
        "cuda-top-k",
        partial(workloads.top_k, training=True),
        Shape(32768, 64, 4, 128, device="cuda"),
        ("fla.ops.nsa", "dense"),
        "{shape}, 16 blocks of 64, with backward",
    ),
    Row(
        "cuda-block-mask",
        workloads.block_mask,
        Shape(32768, 32, 32, 128, device="cuda"),
        ("flex_attention", "dense"),
        "{shape}, 1 tile in 8",
    ),
]


def _in_both_dtypes(*rows: Row) -> list[Row]:
    shapes = ((row, replace(row.shape, dtype=dtype)) for row in rows for dtype in (torch.float32, torch.bfloat16))
    return [row._replace(name=f"{row.name}-{shape.dtype_name}", shape=shape) for row, shape in shapes]


_sweep = partial(Row, build=dense, peers=("SDPA",), about="{shape.sizes}", table="sweep")
SWEEP_ROWS = _in_both_dtypes(*(_sweep(f"sweep-{name}", shape=shape) for name, shape in SHAPES.items()))

SERVING_ROWS = [
    Row(f"serving-{name}", partial(decode, shortest=0.9), shape, _DECODE_PEERS, "{shape.sizes}", table="serving")
    for name, shape in SERVING_SHAPES.items()
]

_model = partial(Row, grows=False, table="models", setting=torch.no_grad)
MODEL_ROWS = _in_both_dtypes(
    _model("model-prompt", models.prompt, Shape(4096, 9, 3, 64), ("SDPA",), "SmolLM2-135M, {shape.tokens} tokens"),
    _model(
        "model-decode",
        models.decode,
        Shape(8192, 9, 3, 64),
        ("SDPA", "SDPA, static cache", "eager"),
        "SmolLM2-135M, one token after {shape.tokens}",
    ),
    _model(
        "model-ragged",
        models.ragged,
        Shape(256, 9, 3, 64, batch=24),
        ("SDPA, padded", "SDPA, packed", "SDPA, one by one"),
        "SmolLM2-135M, {shape.batch} prompts of up to {shape.tokens} tokens",
    ),
    _model("model-image", models.image, Shape(4096, 6, 6, 64), ("SDPA",), "ViT-S/16, {shape.tokens} patches"),
)
REDIRECT_ROW = _model(
    "redirect-cuda",
    redirected.decode,
    Shape(128, 9, 3, 64, dtype=torch.float32),
    ("written for the CPU",),
    "SmolLM2-135M with CUDA redirected, 16 tokens after {shape.tokens}",
)

ROWS = {row.name: row for row in CPU_ROWS + CUDA_ROWS + SWEEP_ROWS + SERVING_ROWS + MODEL_ROWS + [REDIRECT_ROW]}

# A backend whose memory is quadratic in the tokens needs gigabytes for this.
MEMORY_ROW = Row("memory", partial(workloads.train, left=512), Shape(32768, 1, 1, 32), ())
