"""FlashAttention-2, from 2.6 on: Ampere and newer, and ROCm."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ...core.attention.new_tokens import NewTokens
from ...core.attention.request import Facts, Request
from .generation import COMMON_FEATURES, Generation
from .packages import Gpu, Package, Unusable, import_module, package

_OLDEST = Version("2.6")
_SOFTCAP_BACKWARD = Version("2.6.2")
_BLACKWELL_AND_ROCM = Version("2.7.3")
_LARGE_SHARED_MEMORY = (80, 90, 100, 103)
_MAX_BATCH = 2**16 - 1  # an axis of the launch grid
_MAX_SPLITS = 128
# Each of FA2's arguments, and the field that it takes.
_DENSE = {"q": "q", "k": "k", "v": "v", "alibi_slopes": "alibi_slopes"}
_VARLEN = _DENSE | {"cu_seqlens_q": "cu_seqlens_q", "cu_seqlens_k": "cu_seqlens_k", "block_table": "block_table"}
_CACHED = {
    "q": "q", "k_cache": "k", "v_cache": "v", "k": "k_new", "v": "v_new", "alibi_slopes": "alibi_slopes",
    "rotary_cos": "rotary_cos", "rotary_sin": "rotary_sin", "rotary_interleaved": "rotary_interleaved",
    "cache_seqlens": "seqused_k", "cache_batch_idx": "cache_batch_idx", "block_table": "block_table",
}  # fmt: skip


class FA2(Generation):
    name = "FA2"
    features = COMMON_FEATURES | {"alibi", "dropout", "leftpad"}

    @staticmethod
    def load() -> Package:
        module = import_module("flash_attn.flash_attn_interface")
        version = Version(getattr(import_module("flash_attn"), "__version__", "0"))
        if version < _OLDEST:
            raise Unusable(f"{version} is too old; {_OLDEST} or later is needed")
        if getattr(module, "USE_TRITON_ROCM", False):
            raise Unusable(f"{version} is the Triton build for ROCm, which ignores arguments such as window_size")
        return package(
            version, module, forward="_flash_attn_forward", backward="_flash_attn_backward",
            varlen_forward="_flash_attn_varlen_forward", varlen_backward="_flash_attn_varlen_backward",
            kvcache="flash_attn_with_kvcache",
        )  # fmt: skip

    @staticmethod
    def runs_on(gpu: Gpu) -> bool:
        return gpu.rocm or gpu.arch >= 80

    @staticmethod
    def limits(facts: Facts, gpu: Gpu, package: Package) -> Iterator[str]:
        paged, varlen = facts.block_table is not None, facts.cu_seqlens_q is not None
        if (gpu.rocm or gpu.arch > 90) and package.version < _BLACKWELL_AND_ROCM:
            yield f"needs version {_BLACKWELL_AND_ROCM} or later on {gpu}"
        if facts.page_size % (multiple := 128 if gpu.rocm else 256):
            yield f"needs a page size that is a multiple of {multiple}, not {facts.page_size}"
        if facts.batch > _MAX_BATCH:
            yield f"takes at most {_MAX_BATCH} sequences"
        if not paged and varlen != (facts.cu_seqlens_k is not None):
            yield "needs both cu_seqlens_q and cu_seqlens_k, or neither"
        if _uses_kvcache(facts) and (facts.needs_grad or facts.dropout_p):
            yield "has no backward pass or dropout over a cache"
        if facts.cache_leftpad is not None and (paged or varlen or gpu.rocm):
            yield "does not support cache_leftpad with block_table or varlen, or on ROCm"
        elif facts.cache_leftpad is not None and "cache_leftpad" not in package.parameters["kvcache"]:
            yield "needs version 2.6.1 or later for cache_leftpad"
        if varlen and facts.seqused_k is not None:
            if facts.needs_grad or (gpu.rocm and not paged):
                yield "does not support seqused_k in the backward pass, or on ROCm without pages"
            elif not paged and "seqused_k" not in package.parameters["varlen_forward"]:
                yield "needs version 2.6.2 or later for seqused_k"
        if varlen and paged and (facts.needs_lse or facts.s_aux is not None):
            yield "misplaces the LSE of a paged varlen call, so it cannot return it or add s_aux"
        if facts.dropout_p and (facts.softcap or paged):
            yield "does not support dropout with softcap or block_table"
        if facts.softcap and gpu.rocm:
            yield "does not support softcap on ROCm"
        if facts.softcap and facts.needs_grad and package.version < _SOFTCAP_BACKWARD:
            yield f"needs version {_SOFTCAP_BACKWARD} or later for the gradient of softcap"
        wide = max(facts.head_dim, facts.head_dim_v) > 192
        if wide and facts.dropout_p and facts.needs_grad and not (gpu.rocm or gpu.arch in _LARGE_SHARED_MEMORY):
            yield f"has no backward pass with dropout above head size 192 on {gpu}"
        if not varlen and _clips_window(facts):
            yield "misplaces window_size when the queries outnumber the keys by two or more"

    def configure(self, gpu: Gpu) -> None:
        facts, (_, functions, parameters, _) = self.facts, self.package
        self.varlen, self.cached = facts.cu_seqlens_q is not None, _uses_kvcache(facts)
        # A varlen call names its own bound on the keys. One that covers the queries too keeps the window in place.
        seqlen_k = max(facts.seqlen_k, facts.seqlen_q) if self.varlen else facts.capacity
        left, right = (side if side < seqlen_k else -1 for side in (facts.window_left, facts.window_right))
        if facts.alibi_slopes is not None and self.reads_lse and (left, right) == (-1, 0):
            # The causal kernel adds slope * key, which shifts the LSE. A window that hides nothing gets the true form.
            left = seqlen_k - 1
        options: dict[str, Any] = {"softmax_scale": facts.softmax_scale, "softcap": facts.softcap, "causal": right == 0}
        window = (left, right or -1)

        # Only a row with no key needs its LSE converted, and a dense call tells whether it has one.
        ragged = self.varlen or self.cached
        self.has_empty_rows = ragged or (right >= 0 and facts.seqlen_q > facts.seqlen_k + right)
        self.folds_heads = self.takes_offsets = False
        self.adapts = facts.alibi_slopes is not None or facts.dropout_p > 0
        if self.cached:
            splits = min(facts.num_splits, _MAX_SPLITS)
            options.update(window_size=window, num_splits=splits, return_softmax_lse=True)
            leftpad = {} if facts.cache_leftpad is None else {"cache_leftpad": "cache_leftpad"}
            self.bind_forward("kvcache", _CACHED | leftpad, options)
            return

        forward, backward = ("varlen_forward", "varlen_backward") if self.varlen else ("forward", "backward")
        fields = dict(_VARLEN if self.varlen else _DENSE)
        options["dropout_p"] = facts.dropout_p
        if "window_size" in parameters[forward]:
            options["window_size"] = window
        else:
            options["window_size_left"], options["window_size_right"] = window
        if self.varlen:
            options.update(max_seqlen_q=facts.seqlen_q, max_seqlen_k=seqlen_k)
            if "zero_tensors" in parameters[forward]:
                options["zero_tensors"], self.masks_lse = True, False
            else:
                self.masks_out = self.masks_gradients = True
            self.needs_lengths &= facts.cu_seqlens_k is None
            self.drops_offsets = False
            if facts.seqused_k is not None or self.needs_lengths:
                paged = facts.block_table is not None
                # Pages need only lengths, which some builds take as offsets alone.
                self.takes_offsets = paged and (gpu.rocm or "seqused_k" not in parameters[forward])
                if not self.takes_offsets:
                    fields["seqused_k"] = "seqused_k"
                if not self.takes_offsets and facts.cu_seqlens_k is None:
                    fields["cu_seqlens_k"] = "cu_seqlens_q"  # required, though pages ignore it
            plain = left < 0 and right <= 0 and not facts.dropout_p and facts.alibi_slopes is None
            self.folds_heads = plain and facts.seqlen_q == 1 and facts.heads > facts.heads_k
            self.adapts |= self.folds_heads or self.takes_offsets
        self.bind_forward(forward, fields, options | {"return_softmax": False})
        self.call_backward = partial(functions[backward], **options, deterministic=facts.deterministic)

    def fuses(self, new: NewTokens) -> bool:
        return self.cached and new.cu_seqlens_k_new is None and new.rotary_seqlens is None and self.can_append(new)

    def run_forward(self, request: Request, new: NewTokens) -> tuple[Any, ...]:
        if request.alibi_slopes is not None:
            request = request._replace(alibi_slopes=_slopes(request.alibi_slopes))
        if self.takes_offsets:
            assert request.seqused_k is not None
            offsets = torch.nn.functional.pad(request.seqused_k.cumsum(0, dtype=torch.int32), (1, 0))
            request = request._replace(cu_seqlens_k=offsets)
        results = self._one_query_each(request, new) if self.folds_heads else self.call_forward(request, new, None)
        # The LSE is followed by S_dmask and rng_state, and in 2.6 preceded by the padded inputs.
        lse = results[1 if self.cached else -3]
        if self.reads_lse and self.has_empty_rows:
            lse.nan_to_num_(nan=torch.nan, posinf=-torch.inf, neginf=-torch.inf)
        return results[0], lse, results[-1] if request.dropout_p else None

    def run_backward(self, request: Request, **tensors: Tensor) -> tuple[Tensor, ...]:
        lse = tensors.pop("lse")
        if self.has_empty_rows:
            lse = lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)
        arguments: dict[str, Any] = {"softmax_lse": lse, "rng_state": request.seed if request.dropout_p else None}
        arguments["alibi_slopes"] = None if request.alibi_slopes is None else _slopes(request.alibi_slopes)
        if self.varlen:
            arguments.update(cu_seqlens_q=request.cu_seqlens_q, cu_seqlens_k=request.cu_seqlens_k)
        gradients = self.gradient_buffers(tensors, zeroed=False)
        self.call_backward(**tensors, **gradients, **arguments)
        return tuple(gradients.values())

    def _one_query_each(self, request: Request, new: NewTokens) -> Any:
        """With max_seqlen_q = 1, FA2 folds a GQA group into rows and takes token i for sequence i, offsets unread.

        That path is its fast decode, so keep it, and make the assumption true where a sequence is empty.
        """
        assert request.cu_seqlens_q is not None
        q, starts, total = request.q, request.cu_seqlens_q[:-1], len(request.q)
        tokens = starts.where(starts < request.cu_seqlens_q[1:], total)  # an empty sequence's goes to a spare row
        one_each = torch.arange(len(starts) + 1, dtype=torch.int32, device=q.device)
        request = request._replace(q=q[tokens.clamp(max=total - 1)], cu_seqlens_q=one_each)
        rows, *_, row_lse, _, _ = self.call_forward(request, new, None)
        out, lse = rows.new_zeros(total + 1, *rows.shape[1:]), None
        out[tokens] = rows
        if self.reads_lse:
            lse = row_lse.new_full((request.heads, total + 1), -torch.inf)
            lse[:, tokens] = row_lse
            lse = lse[:, :total].contiguous()
        return out[:total], lse, None, None


def _uses_kvcache(facts: Facts) -> bool:
    indexed = (facts.seqused_k, facts.cache_leftpad, facts.cache_batch_idx, facts.block_table)
    return facts.cu_seqlens_q is None and (facts.from_cache or any(x is not None for x in indexed))


def _clips_window(facts: Facts) -> bool:
    """FA2 drops a side that reaches the key length. If just one side is left, it sets the other to that length."""
    seqlen_k, right = facts.capacity, facts.window_right
    if 0 <= right < seqlen_k or not seqlen_k:
        return False
    reach = facts.seqlen_q - 1  # from the first query's diagonal to the last key
    wanted = reach if right < 0 else min(right, reach)
    return wanted != (min(seqlen_k, reach) if 0 <= facts.window_left < seqlen_k else reach)


def _slopes(slopes: Tensor) -> Tensor:
    slopes = slopes[0] if slopes.dim() == 2 and len(slopes) == 1 else slopes
    if slopes.dtype is torch.float32 and slopes.stride(-1) == 1:
        return slopes
    return slopes.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
