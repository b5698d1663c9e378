"""FlashAttention-4, which compiles its kernels on first use: made for Blackwell and Hopper."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ...core.attention.new_tokens import NewTokens
from ...core.attention.request import Facts, Request
from .. import real_flash_attn as vendor
from .generation import COMMON_FEATURES, Generation, round_up
from .packages import NOT_INSTALLED, Gpu, Package, Unusable, import_module, package

_OLDEST = Version("4.0.0b43")  # its limits move with each beta, and the table below is this one's
_BLACKWELL = (10, 11)  # 12 is the consumer line, which runs Ampere's kernels
# Each of FA4's arguments, and the field that it takes.
_FIELDS = {
    "q": "q", "k": "k", "v": "v", "qv": "qv", "out": "out", "learnable_sink": "s_aux", "page_table": "block_table",
    "cu_seqlens_q": "cu_seqlens_q", "cu_seqlens_k": "cu_seqlens_k", "seqused_q": "seqused_q", "seqused_k": "seqused_k",
}  # fmt: skip


class FA4(Generation):
    name = "FA4"
    features = COMMON_FEATURES | {"seqused_q", "qv"}
    has_sinks = True

    @staticmethod
    def load() -> Package:
        # FA2 ships an early flash_attn.cute of its own, so the module proves nothing.
        if (installed := vendor.real_version("flash-attn-4")) is None:
            raise Unusable(NOT_INSTALLED)
        if (version := Version(installed)) < _OLDEST:
            raise Unusable(f"{version} is too old; {_OLDEST} or later is needed")
        module = import_module("flash_attn.cute.interface")
        return package(version, module, forward="_flash_attn_fwd", backward="_flash_attn_bwd")

    @staticmethod
    def runs_on(gpu: Gpu) -> bool:
        return 8 <= gpu.arch // 10 <= 12

    @staticmethod
    def head_dims(facts: Facts, gpu: Gpu, package: Package) -> tuple[int, int] | None:
        family, sizes = gpu.arch // 10, (round_up(facts.head_dim), round_up(facts.head_dim_v))
        if facts.qv is not None:
            return sizes if sizes == (64, 512) else None
        if max(sizes) > 256:
            return None
        if family in _BLACKWELL:
            return sizes if max(sizes) <= 128 else (192, 128) if sizes[0] <= 192 and sizes[1] <= 128 else (256, 256)
        return (max(sizes), max(sizes)) if facts.needs_grad else sizes

    @staticmethod
    def limits(facts: Facts, gpu: Gpu, package: Package) -> Iterator[str]:
        family, paged = gpu.arch // 10, facts.block_table is not None
        if facts.cache_batch_idx is not None and not paged:
            yield "supports cache_batch_idx only with block_table"
        if paged and (facts.head_dim % 16 or facts.head_dim_v % 16):
            yield "needs head sizes that are multiples of 16 with block_table"
        if facts.needs_grad and family == 8:
            yield f"has no backward pass on {gpu}"
        if facts.needs_grad and family == 12 and facts.deterministic:
            yield f"has no deterministic backward pass on {gpu}"
        if facts.qv is not None:
            if family not in _BLACKWELL or facts.heads_k > 1 or facts.heads > 128:
                yield "supports qv only on sm_100 to sm_110, with one KV head and at most 128 query heads"
            if facts.window_left >= 0 or facts.window_right > 0 or facts.softcap or facts.s_aux is not None:
                yield "does not support qv with window_size, softcap or s_aux"

    def configure(self, gpu: Gpu) -> None:
        facts, functions = self.facts, self.package.functions
        options: dict[str, Any] = {
            "softmax_scale": facts.softmax_scale,
            "softcap": facts.softcap,
            "causal": facts.window_right == 0,
            "window_size_left": facts.window_left if facts.window_left >= 0 else None,
            "window_size_right": facts.window_right if facts.window_right > 0 else None,
            "max_seqlen_q": facts.seqlen_q,
            "max_seqlen_k": facts.seqlen_k,
        }
        # Splitting the keys pays in decoding. 0 leaves the number to FA4, which allows few that a caller might name.
        decoding = facts.from_cache or facts.block_table is not None
        splits = 0 if decoding and facts.num_splits != 1 and gpu.arch // 10 in _BLACKWELL else 1
        self.bind_forward("forward", _FIELDS, options | {"num_splits": splits, "return_lse": self.returns_lse})
        self.brings_out, self.adapts = self.has_padding, facts.s_aux is not None
        self.call_backward = partial(functions["backward"], **options, deterministic=facts.deterministic)

    def run_forward(self, request: Request, new: NewTokens) -> tuple[Any, ...]:
        if request.s_aux is not None and request.s_aux.dtype is torch.float64:
            request = request._replace(s_aux=request.s_aux.float())
        out, lse = self.call_forward(request, new, self.zeros(request.q) if self.brings_out else None)[:2]
        if request.qv is not None and self.returns_lse:  # with qv, heads come last
            lse = lse.transpose(-1, -2).contiguous()
        return out, lse, None

    def run_backward(self, request: Request, **tensors: Tensor) -> tuple[Tensor, ...]:
        unused_keys = request.cu_seqlens_k is not None or request.seqused_k is not None
        gradients = self.gradient_buffers(tensors, zeroed=self.has_padding or unused_keys)
        self.call_backward(
            **tensors, **gradients,
            cu_seqlens_q=request.cu_seqlens_q, cu_seqlens_k=request.cu_seqlens_k,
            seqused_q=request.seqused_q, seqused_k=request.seqused_k,
        )  # fmt: skip
        return tuple(gradients.values())
