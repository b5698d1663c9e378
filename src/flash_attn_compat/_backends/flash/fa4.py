"""FlashAttention-4, which compiles its kernels on first use: made for Blackwell and Hopper."""

from collections.abc import Iterator
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..._core import real_flash_attn as vendor
from ..._core.attention.parts import NewTokens
from ..._core.attention.request import AnyCall, Request
from ..common.tensors import round_up
from .generation import COMMON_FEATURES, Generation
from .packages import NOT_INSTALLED, Gpu, Package, Unusable, import_module, package

_OLDEST = Version("4.0.0b43")  # its limits move with each beta, and the table below is this one's
_BLACKWELL = (10, 11)  # 12 is the consumer line, which runs Ampere's kernels
_TILE_ROWS, _PROCESSORS = 128, 100


class FA4(Generation):
    name = "FA4"
    features = COMMON_FEATURES | {"seqused_q", "qv"}

    @staticmethod
    def load() -> Package:
        # FA2 ships an early flash_attn.cute of its own, so finding that module does not mean that FA4 is there.
        if (installed := vendor.real_version("flash-attn-4")) is None:
            raise Unusable(NOT_INSTALLED)
        if (version := Version(installed)) < _OLDEST:
            raise Unusable(f"{version} is too old; {_OLDEST} or later is needed")
        module = import_module("flash_attn.cute.interface")
        return package(version, module, forward="_flash_attn_fwd", backward="_flash_attn_bwd")

    @staticmethod
    def runs_on(gpu: Gpu) -> bool:
        return 8 <= gpu.arch // 10 <= 12

    def head_dims(self) -> tuple[int, int] | None:
        facts, family = self.facts, self.gpu.arch // 10
        sizes = round_up(facts.head_dim, 8), round_up(facts.head_dim_v, 8)
        if facts.qv is not None:
            return sizes if sizes == (64, 512) else None
        if max(sizes) > 256:
            return None
        if family in _BLACKWELL:
            return sizes if max(sizes) <= 128 else (192, 128) if sizes[0] <= 192 and sizes[1] <= 128 else (256, 256)
        return (max(sizes), max(sizes)) if facts.options.needs_grad else sizes

    @staticmethod
    def regime(call: AnyCall) -> tuple[bool, ...]:
        return (_has_few_tiles(call),)

    def limits(self) -> Iterator[str]:
        facts, gpu = self.facts, self.gpu
        mask, scores, needs_grad = facts.mask, facts.scores, facts.options.needs_grad
        family, paged = gpu.arch // 10, facts.page_size
        if facts.layout.cache_batch_idx is not None and not paged:
            yield "supports cache_batch_idx only with block_table"
        if paged and (facts.head_dim % 16 or facts.head_dim_v % 16):
            yield "needs head sizes that are multiples of 16 with block_table"
        if paged and family in (9, *_BLACKWELL) and (paged % 64 == 0 or 64 < paged <= 192 or mask.window_left >= 0):
            # It loads a page of its tile's size whole, and a window's first tile reaches into freed pages.
            yield f"would let a NaN in an unused slot through, with pages of {paged} keys or with pages and a window"
        if family not in _BLACKWELL and _has_few_tiles(facts) and not (needs_grad or facts.options.backend):
            yield f"does not split the keys on {gpu}, and would leave most of the GPU idle"
        if needs_grad and family == 8:
            yield f"has no backward pass on {gpu}"
        if needs_grad and family == 12 and facts.options.deterministic:
            yield f"has no deterministic backward pass on {gpu}"
        if needs_grad and family == 12 and max(facts.head_dim, facts.head_dim_v) > 160:
            yield f"has no backward pass above head size 160 on {gpu}, where it exceeds the shared memory"
        if facts.qv is not None:
            if family not in _BLACKWELL or facts.heads_k > 1 or facts.heads > 128:
                yield "supports qv only on sm_100 to sm_110, with one KV head and at most 128 query heads"
            if mask.window_left >= 0 or mask.window_right > 0 or scores.softcap or scores.s_aux is not None:
                yield "does not support qv with window_size, softcap or s_aux"

    def native_fields(self) -> tuple[str, ...]:
        return ("s_aux",)

    def run_forward(self, request: Request, new: NewTokens) -> tuple[Tensor, Tensor | None, Tensor | None]:
        sinks = request.scores.s_aux
        if sinks is not None and sinks.dtype is torch.float64:
            sinks = sinks.float()
        # Splitting the keys speeds up decoding. FA4 rejects most explicit numbers of splits, and 0 lets it choose.
        decoding = request.layout.from_cache or request.layout.block_table is not None
        splits = 0 if decoding and request.options.num_splits != 1 and self.gpu.arch // 10 in _BLACKWELL else 1
        out, lse, *_ = self.package.call(
            "forward", q=request.q, k=request.k, v=request.v, qv=request.qv, out=self.zeroed_output(request),
            page_table=request.layout.block_table, learnable_sink=sinks, num_splits=splits,
            return_lse=request.options.needs_lse or request.options.needs_grad, **_options(request),
        )  # fmt: skip
        if lse is not None and request.qv is not None:  # with qv, heads come last
            lse = lse.transpose(-1, -2)
        return out, lse, None

    def run_backward(self, request: Request, lse: Tensor, **tensors: Tensor) -> None:
        self.package.call(
            "backward", **tensors, lse=lse, deterministic=request.options.deterministic, **_options(request)
        )


def _has_few_tiles(call: AnyCall) -> bool:
    """Whether it decodes, with too few tiles to fill a GPU and with enough keys to split."""
    rows = call.seqlen_q * call.heads // call.heads_k
    return rows <= _TILE_ROWS and call.batch * call.heads_k < _PROCESSORS and call.seqlen_k >= 512


def _options(request: Request) -> dict[str, Any]:
    """The arguments that both passes take."""
    return {
        "cu_seqlens_q": request.layout.cu_seqlens_q,
        "cu_seqlens_k": request.layout.cu_seqlens_k,
        "seqused_q": request.layout.seqused_q,
        "seqused_k": request.layout.seqused_k,
        "max_seqlen_q": request.seqlen_q,
        "max_seqlen_k": request.seqlen_k,
        "softmax_scale": request.scores.softmax_scale,
        "softcap": request.scores.softcap,
        "causal": request.mask.window_right == 0,
        "window_size_left": request.mask.window_left if request.mask.window_left >= 0 else None,
        "window_size_right": request.mask.window_right if request.mask.window_right > 0 else None,
    }
