"""FlashAttention-3, from the tree of flash-attn 2.7.4 on: made for Hopper, and also built for Ampere and Ada."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ...core.attention.new_tokens import NewTokens
from ...core.attention.request import Facts, Request
from .. import real_flash_attn as vendor
from .generation import COMMON_FEATURES, Generation, round_up
from .packages import Gpu, Package, Unusable, import_module, package

_MAX_SPLITS = 256
_HEAD_DIMS = (64, 96, 128, 192, 256)
# Each of FA3's arguments, and the field that it takes.
_FIELDS = {
    "q": "q", "k": "k", "v": "v", "k_new": "k_new", "v_new": "v_new",
    "cu_seqlens_q": "cu_seqlens_q", "cu_seqlens_k": "cu_seqlens_k", "cu_seqlens_k_new": "cu_seqlens_k_new",
    "seqused_q": "seqused_q", "seqused_k": "seqused_k",
    "page_table": "block_table", "kv_batch_idx": "cache_batch_idx", "leftpad_k": "cache_leftpad",
    "rotary_cos": "rotary_cos", "rotary_sin": "rotary_sin", "rotary_interleaved": "rotary_interleaved",
}  # fmt: skip
# Older releases lack these. `limits` and `fuses` keep from them the calls that need one.
_NEWER_FIELDS = {"qv": "qv", "seqlens_rotary": "rotary_seqlens"}
_NO_DESCALES = {"q_descale": None, "k_descale": None, "v_descale": None}


class FA3(Generation):
    name = "FA3"
    features = COMMON_FEATURES | {"attention_chunk", "seqused_q", "leftpad", "qv"}

    @staticmethod
    def load() -> Package:
        module = import_module("flash_attn_interface")
        version = Version(vendor.real_version("flash-attn-3") or "3")
        found = package(version, module, forward="_flash_attn_forward", backward="_flash_attn_backward")
        if not {"page_table", "leftpad_k", "seqused_q", "num_splits"} <= found.parameters["forward"].keys():
            raise Unusable("is too old; build it from flash-attn 2.7.4 or later")
        flags = {}
        with suppress(Unusable):  # only newer builds record their options
            flags = import_module("flash_attn_config").CONFIG["build_flags"]
        return found._replace(disabled=frozenset(flag.partition("_DISABLE_")[2] for flag, on in flags.items() if on))

    @staticmethod
    def runs_on(gpu: Gpu) -> bool:
        return 80 <= gpu.arch <= 90

    @staticmethod
    def head_dims(facts: Facts, gpu: Gpu, package: Package) -> tuple[int, int] | None:
        size, size_v = round_up(facts.head_dim), round_up(facts.head_dim_v)
        if gpu.arch == 90 and "qv" in package.parameters["forward"]:
            if size <= 64 < size_v <= 512 and "HDIMDIFF64" not in package.disabled:
                return size, size_v
            if 128 < size <= 192 and 96 < size_v <= 128 and "HDIMDIFF192" not in package.disabled:
                return size, size_v
        size = max(size, size_v)
        return (size, size) if any(size <= n and f"HDIM{n}" not in package.disabled for n in _HEAD_DIMS) else None

    @staticmethod
    def limits(facts: Facts, gpu: Gpu, package: Package) -> Iterator[str]:
        widest = max(facts.head_dim, facts.head_dim_v)
        if facts.attention_chunk and "attention_chunk" not in package.parameters["forward"]:
            yield "is too old for attention_chunk"
        if facts.qv is not None and not (gpu.arch == 90 and facts.head_dim <= 64 and facts.head_dim_v >= 256):
            yield "supports qv only on sm_90, with a head size of at most 64 and a V head size of at least 256"
        elif facts.qv is not None and "qv" not in package.parameters["forward"]:
            yield "is too old for qv"
        if facts.needs_grad and (facts.attention_chunk or widest > 256):
            yield "has no backward pass with attention_chunk or above head size 256"
        if facts.needs_grad and facts.deterministic and widest > 192:
            yield "has no deterministic backward pass above head size 192"
        if package.disabled:
            ragged = facts.cu_seqlens_q, facts.cu_seqlens_k, facts.seqused_q, facts.seqused_k, facts.cache_leftpad
            used = {
                "BACKWARD": facts.needs_grad,
                "PAGEDKV": facts.block_table is not None,
                "VARLEN": facts.block_table is not None or any(x is not None for x in ragged),
                "LOCAL": facts.window_left >= 0 or facts.window_right > 0 or facts.attention_chunk,
                "SOFTCAP": facts.softcap,
                "FP16": facts.q.dtype == torch.float16,
                "SM8x": gpu.arch < 90,
            }
            yield from (f"was built with DISABLE_{flag}" for flag in used if used[flag] and flag in package.disabled)

    def configure(self, gpu: Gpu) -> None:
        facts, (_, functions, parameters, disabled) = self.facts, self.package
        fields = _FIELDS | {name: field for name, field in _NEWER_FIELDS.items() if name in parameters["forward"]}
        fields["out_" if "out_" in parameters["forward"] else "out"] = "out"
        options: dict[str, Any] = {"softmax_scale": facts.softmax_scale, "softcap": facts.softcap}
        causal, window = facts.window_right == 0, (facts.window_left, facts.window_right or -1)
        if "window_size" in parameters["forward"]:
            options["window_size"] = window
        else:
            options["window_size_left"], options["window_size_right"] = window
        options.update(max_seqlen_q=facts.seqlen_q, max_seqlen_k=facts.seqlen_k)

        forward = _NO_DESCALES | options
        if facts.attention_chunk:
            forward["attention_chunk"] = facts.attention_chunk
        # Splitting the keys pays in decoding. 0 leaves the number to FA3.
        decoding = facts.from_cache or facts.block_table is not None
        splits = 1 if "SPLIT" in disabled else min(facts.num_splits, _MAX_SPLITS) or int(not decoding)
        self.bind_forward("forward", fields, forward | {"causal": causal, "num_splits": splits})
        self.brings_out = self.has_padding
        options["is_causal" if "is_causal" in parameters["backward"] else "causal"] = causal
        self.call_backward = partial(functions["backward"], **options, deterministic=facts.deterministic)

    def fuses(self, new: NewTokens) -> bool:
        facts = self.facts
        if "APPENDKV" in self.package.disabled or facts.cu_seqlens_k is not None:
            return False
        if new.rotary_seqlens is not None and "seqlens_rotary" not in self.package.parameters["forward"]:
            return False
        # A window decides whether the queries' positions advance, and FA3 drops wide ones by a rule of its own.
        windowed = facts.window_right > 0 or (facts.window_left >= 0 and facts.window_right < 0)
        return not (new.rotary_cos is not None and windowed and facts.seqlen_q > 1) and self.can_append(new)

    def run_forward(self, request: Request, new: NewTokens) -> tuple[Any, ...]:
        results = self.call_forward(request, new, self.zeros(request.q) if self.brings_out else None)
        return results[0], results[1], None

    def run_backward(self, request: Request, **tensors: Tensor) -> tuple[Tensor, ...]:
        unused_keys = request.cu_seqlens_k is not None or request.seqused_k is not None
        gradients = self.gradient_buffers(tensors, zeroed=self.has_padding or unused_keys)
        self.call_backward(
            softmax_lse=tensors.pop("lse"), **tensors, **gradients,
            cu_seqlens_q=request.cu_seqlens_q, cu_seqlens_k=request.cu_seqlens_k,
            sequed_q=request.seqused_q, sequed_k=request.seqused_k,  # FA3's spelling
        )  # fmt: skip
        return tuple(gradients.values())
