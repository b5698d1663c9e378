"""FlashAttention-3, from the tree of flash-attn 2.7.4 on: made for Hopper, and also built for Ampere and Ada."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..._core import real_flash_attn as vendor
from ..._core.attention.parts import NewTokens
from ..._core.attention.request import Request
from ..common.layouts import is_dense
from ..common.tensors import round_up
from . import unused
from .generation import COMMON_FEATURES, Generation
from .packages import Gpu, Package, Unusable, import_module, package

_MAX_SPLITS = 256
_HEAD_DIMS = (64, 96, 128, 192, 256)
_FP8 = torch.float8_e4m3fn


class FA3(Generation):
    name = "FA3"
    features = COMMON_FEATURES | {"attention_chunk", "seqused_q", "leftpad", "qv", "fp8", "descale"}

    @staticmethod
    def load() -> Package:
        module = import_module("flash_attn_interface")
        version = Version(vendor.real_version("flash-attn-3") or "3")
        found = package(version, module, forward="_flash_attn_forward", backward="_flash_attn_backward")
        if not {"page_table", "leftpad_k", "seqused_q", "num_splits"} <= found.parameters["forward"]:
            raise Unusable("is too old; build it from flash-attn 2.7.4 or later")
        flags = {}
        with suppress(Unusable):  # only newer builds record their options
            flags = import_module("flash_attn_config").CONFIG["build_flags"]
        return found._replace(disabled=frozenset(flag.partition("_DISABLE_")[2] for flag, on in flags.items() if on))

    @staticmethod
    def runs_on(gpu: Gpu) -> bool:
        return 80 <= gpu.arch <= 90

    def head_dims(self) -> tuple[int, int] | None:
        facts, gpu, package = self.facts, self.gpu, self.package
        size, size_v = (round_up(n, 16 if facts.storage.fp8_q else 8) for n in (facts.head_dim, facts.head_dim_v))
        if gpu.arch == 90 and "qv" in package.parameters["forward"]:
            if size <= 64 < size_v <= 512 and "HDIMDIFF64" not in package.disabled and not facts.storage.fp8_q:
                return size, size_v
            if 128 < size <= 192 and 96 < size_v <= 128 and "HDIMDIFF192" not in package.disabled:
                return size, size_v
        size = max(size, size_v)
        return (size, size) if any(size <= n and f"HDIM{n}" not in package.disabled for n in _HEAD_DIMS) else None

    def limits(self) -> Iterator[str]:
        facts, gpu, package = self.facts, self.gpu, self.package
        mask, widest = facts.mask, max(facts.head_dim, facts.head_dim_v)
        if _FP8 in (facts.k.dtype, facts.v.dtype) and not (facts.storage.fp8_q and gpu.arch == 90 and facts.qv is None):
            yield "supports fp8 only on sm_90, for q, k and v together, and without qv or rotary"
        if facts.mask.attention_chunk and "attention_chunk" not in package.parameters["forward"]:
            yield "is too old for attention_chunk"
        if facts.qv is not None and not (gpu.arch == 90 and facts.head_dim <= 64 and facts.head_dim_v >= 256):
            yield "supports qv only on sm_90, with a head size of at most 64 and a V head size of at least 256"
        elif facts.qv is not None and "qv" not in package.parameters["forward"]:
            yield "is too old for qv"
        if facts.options.needs_grad and (facts.mask.attention_chunk or widest > 256):
            yield "has no backward pass with attention_chunk or above head size 256"
        if facts.options.needs_grad and facts.options.deterministic and widest > 192:
            yield "has no deterministic backward pass above head size 192"
        elif facts.options.needs_grad and facts.options.deterministic and not (gpu.arch == 90 and self._is_recent()):
            yield "ignores deterministic=True, except on sm_90 in builds from December 2025 on"
        if gpu.arch == 90 and facts.page_size and mask.attention_chunk and mask.window_left >= 0:
            yield "would read freed pages with both attention_chunk and window_size"
        if package.disabled:
            used = {
                "BACKWARD": facts.options.needs_grad,
                "PAGEDKV": facts.page_size or (gpu.arch == 90 and unused.is_cache(facts)),
                "VARLEN": not is_dense(facts),
                "LOCAL": mask.window_left >= 0 or mask.window_right > 0 or mask.attention_chunk,
                "SOFTCAP": facts.scores.softcap,
                "FP16": facts.q.dtype == torch.float16,
                "FP8": facts.storage.fp8_q,
                "SM8x": gpu.arch < 90,
            }
            yield from (f"was built with DISABLE_{flag}" for flag in used if used[flag] and flag in package.disabled)

    def _is_recent(self) -> bool:
        """Later than flash-attn 2.8.3. FA3's own version number does not tell its builds apart."""
        return "out_" in self.package.parameters["forward"]

    def native_fields(self) -> tuple[str, ...]:
        return ("qk_descale", "v_descale")

    def takes_tokens(self, new: NewTokens) -> bool:
        facts = self.facts
        if "APPENDKV" in self.package.disabled or facts.layout.cu_seqlens_k is not None or facts.storage.fp8_q:
            return False
        if new.rotary_seqlens is not None and "seqlens_rotary" not in self.package.parameters["forward"]:
            return False
        # A window decides whether the queries' positions advance, and FA3 drops wide ones by a rule of its own.
        windowed = facts.mask.window_right > 0 or (facts.mask.window_left >= 0 and facts.mask.window_right < 0)
        return not (new.rotary_cos is not None and windowed and facts.seqlen_q > 1)

    def run_forward(self, request: Request, new: NewTokens) -> tuple[Tensor, Tensor | None, Tensor | None]:
        request = unused.for_forward(request) if self.gpu.arch == 90 else request
        layout, storage = request.layout, request.storage
        q = request.q.to(_FP8) if storage.fp8_q else request.q
        k_descale, v_descale = (x if x is None else x.float() for x in (storage.qk_descale, storage.v_descale))
        # Splitting the keys speeds up decoding. 0 lets FA3 choose the number of splits.
        splits = min(request.options.num_splits, _MAX_SPLITS) or int(not (layout.from_cache or request.page_size))
        splits = 1 if "SPLIT" in self.package.disabled else splits
        output = {"out_" if self._is_recent() else "out": self.zeroed_output(request)}
        chunk = {"attention_chunk": request.mask.attention_chunk} if request.mask.attention_chunk else {}
        out, lse, *_ = self.package.call(
            "forward", q=q, k=request.k, v=request.v, qv=request.qv, k_new=new.k_new, v_new=new.v_new,
            cu_seqlens_k_new=new.cu_seqlens_k_new, seqused_q=layout.seqused_q, seqused_k=layout.seqused_k,
            page_table=layout.block_table, kv_batch_idx=layout.cache_batch_idx, leftpad_k=layout.cache_leftpad,
            rotary_cos=new.rotary_cos, rotary_sin=new.rotary_sin, seqlens_rotary=new.rotary_seqlens,
            rotary_interleaved=new.rotary_interleaved, q_descale=None, k_descale=k_descale, v_descale=v_descale,
            num_splits=splits, **output, **chunk, **self._options("forward", request),
        )  # fmt: skip
        return out, lse, None

    def run_backward(self, request: Request, lse: Tensor, **tensors: Tensor) -> None:
        tensors |= unused.for_backward(request, **tensors) if self.gpu.arch == 90 else {}
        self.package.call(
            "backward", **tensors, softmax_lse=lse, deterministic=request.options.deterministic,
            sequed_q=request.layout.seqused_q, sequed_k=request.layout.seqused_k,  # FA3's spelling
            **self._options("backward", request),
        )  # fmt: skip

    def _options(self, role: str, request: Request) -> dict[str, Any]:
        """The arguments that both passes take."""
        return {
            "cu_seqlens_q": request.layout.cu_seqlens_q,
            "cu_seqlens_k": request.layout.cu_seqlens_k,
            "max_seqlen_q": request.seqlen_q,
            "max_seqlen_k": request.seqlen_k,
            "softmax_scale": request.scores.softmax_scale,
            "softcap": request.scores.softcap,
            **self.package.window(role, request.mask.window_left, request.mask.window_right),
        }
