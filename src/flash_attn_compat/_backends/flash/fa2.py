"""FlashAttention-2, from 2.6 on: Ampere and newer, and ROCm."""

from collections.abc import Iterator
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..._core.attention.parts import NewTokens
from ..._core.attention.request import AnyCall, Facts, Request
from ..common.layouts import even_offsets, is_dense, key_lengths, with_packed_queries
from ..common.results import reads_lse, zero_padding
from ..common.tensors import compact
from .generation import COMMON_FEATURES, Generation
from .packages import Gpu, Package, Unusable, import_module, package

_OLDEST = Version("2.6")
_SOFTCAP_BACKWARD = Version("2.6.2")
_BLACKWELL_AND_ROCM = Version("2.7.3")
_LAST_WITHOUT_HOST_READ = (2, 8, 3)  # later releases read cache_seqlens in every paged flash_attn_with_kvcache
_LARGE_SHARED_MEMORY = (80, 90, 100, 103)
_MAX_BATCH = 2**16 - 1  # an axis of the launch grid
_MAX_SPLITS = 128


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
    def regime(call: AnyCall) -> tuple[bool, ...]:
        return call.seqlen_q == 1, _clips_window(call)

    def limits(self) -> Iterator[str]:
        facts, gpu, package = self.facts, self.gpu, self.package
        layout, scores, needs_grad = facts.layout, facts.scores, facts.options.needs_grad
        paged, varlen = layout.block_table is not None, layout.cu_seqlens_q is not None
        if (gpu.rocm or gpu.arch > 90) and package.version < _BLACKWELL_AND_ROCM:
            yield f"needs version {_BLACKWELL_AND_ROCM} or later on {gpu}"
        if facts.page_size % (multiple := 128 if gpu.rocm else 256):
            yield f"needs a page size that is a multiple of {multiple}, not {facts.page_size}"
        if facts.batch > _MAX_BATCH:
            yield f"takes at most {_MAX_BATCH} sequences"
        if not paged and varlen != (layout.cu_seqlens_k is not None):
            yield "needs both cu_seqlens_q and cu_seqlens_k, or neither"
        if _is_cached(facts) and (needs_grad or scores.dropout_p):
            yield "has no backward pass or dropout over a cache"
        if layout.cache_leftpad is not None and (paged or varlen or gpu.rocm):
            yield "does not support cache_leftpad with block_table or varlen, or on ROCm"
        elif layout.cache_leftpad is not None and "cache_leftpad" not in package.parameters["kvcache"]:
            yield "needs version 2.6.1 or later for cache_leftpad"
        if varlen and layout.seqused_k is not None:
            if needs_grad or (gpu.rocm and not paged):
                yield "does not support seqused_k in the backward pass, or on ROCm without pages"
            elif not paged and "seqused_k" not in package.parameters["varlen_forward"]:
                yield "needs version 2.6.2 or later for seqused_k"
        if paged and reads_lse(facts) and not self._uses_kvcache():
            yield "misplaces the LSE of this paged call, so it cannot return it or add s_aux"
        # For a tile of queries that sees no key, it writes the LSE as if every sequence were as long as the longest.
        if paged and varlen and facts.seqlen_q > 1 and not gpu.rocm:
            yield "may write outside its tensors in a paged varlen call, unless max_seqlen_q is 1"
        if scores.dropout_p and (scores.softcap or paged):
            yield "does not support dropout with softcap or block_table"
        if scores.softcap and gpu.rocm:
            yield "does not support softcap on ROCm"
        if scores.softcap and needs_grad and package.version < _SOFTCAP_BACKWARD:
            yield f"needs version {_SOFTCAP_BACKWARD} or later for the gradient of softcap"
        wide = max(facts.head_dim, facts.head_dim_v) > 192
        if wide and scores.dropout_p and needs_grad and not (gpu.rocm or gpu.arch in _LARGE_SHARED_MEMORY):
            yield f"has no backward pass with dropout above head size 192 on {gpu}"
        if not varlen and _clips_window(facts):
            yield "misplaces window_size when the queries outnumber the keys by two or more"

    def takes_tokens(self, new: NewTokens) -> bool:
        return self._uses_kvcache() and new.cu_seqlens_k_new is None and new.rotary_seqlens is None

    def run_forward(self, request: Request, new: NewTokens) -> tuple[Tensor, Tensor | None, Tensor | None]:
        state = None
        if self._uses_kvcache():
            out, lse = self._kvcache(request, new)
        elif request.layout.cu_seqlens_q is None and request.layout.block_table is None:
            # 2.6 returns the padded inputs too, before the LSE.
            out, *_, lse, _, state = self.package.call(
                "forward", q=request.q, k=request.k, v=request.v, dropout_p=request.scores.dropout_p,
                return_softmax=False, **self._options("forward", request),
            )  # fmt: skip
        elif request.layout.cu_seqlens_q is not None and _needs_one_query_each(request):
            out, lse = self._one_query_each(request, request.layout.cu_seqlens_q)
        else:
            out, lse, state = self._varlen(with_packed_queries(request))
            out = out.reshape(request.out_shape)
        if reads_lse(request):
            lse = lse.masked_fill_(lse == torch.inf, -torch.inf)
        return out, lse, state if request.scores.dropout_p else None

    def run_backward(self, request: Request, lse: Tensor, **tensors: Tensor) -> None:
        role, layout = "backward", dict[str, Any]()
        if request.layout.cu_seqlens_q is not None:
            role, layout = "varlen_backward", self._offsets(request)
        self.package.call(
            role, **tensors, **layout, **self._options(role, request),
            softmax_lse=lse.where(lse != -torch.inf, torch.inf), deterministic=request.options.deterministic,
            dropout_p=request.scores.dropout_p, rng_state=request.scores.seed if request.scores.dropout_p else None,
        )  # fmt: skip
        if request.heads > request.heads_k:  # these are then sums over scratch memory, whatever that held
            zero_padding(tensors["dk"], request.layout.cu_seqlens_k)
            zero_padding(tensors["dv"], request.layout.cu_seqlens_k)

    def _uses_kvcache(self) -> bool:
        reads_on_host = self.package.version.release > _LAST_WITHOUT_HOST_READ and not self.gpu.rocm
        return _is_cached(self.facts) and not (reads_on_host and self.facts.layout.block_table is not None)

    def _kvcache(self, request: Request, new: NewTokens) -> Any:
        q = request.q.clone() if self.gpu.rocm and new.rotary_cos is not None else request.q  # ROCm rotates it in place
        return self.package.call(
            "kvcache", q=q, k_cache=request.k, v_cache=request.v, k=new.k_new, v=new.v_new,
            cache_seqlens=key_lengths(request),  # ROCm's build takes None for an empty cache
            cache_batch_idx=request.layout.cache_batch_idx, cache_leftpad=request.layout.cache_leftpad,
            block_table=request.layout.block_table, rotary_cos=new.rotary_cos, rotary_sin=new.rotary_sin,
            rotary_interleaved=new.rotary_interleaved, num_splits=min(request.options.num_splits, _MAX_SPLITS),
            return_softmax_lse=True, **self._options("kvcache", request),
        )  # fmt: skip

    def _varlen(self, request: Request) -> tuple[Tensor, Tensor, Tensor]:
        known, lengths = self.package.parameters["varlen_forward"], request.layout.seqused_k
        if request.layout.block_table is not None and (self.gpu.rocm or "seqused_k" not in known):
            offsets = torch.nn.functional.pad(key_lengths(request).cumsum(0, dtype=torch.int32), (1, 0))
            request, lengths = request._replace(cu_seqlens_k=offsets), None  # these builds take lengths as offsets
        elif request.layout.block_table is not None:
            request = request._replace(cu_seqlens_k=request.layout.cu_seqlens_q)  # required, though pages ignore it
        out, *_, lse, _, state = self.package.call(
            "varlen_forward", q=request.q, k=request.k, v=request.v, **self._offsets(request), seqused_k=lengths,
            block_table=request.layout.block_table, dropout_p=request.scores.dropout_p, return_softmax=False,
            zero_tensors=True if "zero_tensors" in known else None, **self._options("varlen_forward", request),
        )  # fmt: skip
        return out if "zero_tensors" in known else zero_padding(out, request.layout.cu_seqlens_q), lse, state

    def _one_query_each(self, request: Request, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """FA2's fast decoding takes token i for sequence i. This makes that true where a sequence is empty."""
        q, starts, total = request.q, offsets[:-1], len(request.q)
        tokens = starts.where(starts < offsets[1:], total)  # an empty sequence's goes to a spare row
        one_each = even_offsets(request.batch, 1, q.device)
        rows, row_lse, _ = self._varlen(request._replace(q=q[tokens.clamp(max=total - 1)], cu_seqlens_q=one_each))
        out, lse = rows.new_zeros(total + 1, *rows.shape[1:]), row_lse.new_empty(request.heads, total + 1)
        out[tokens] = rows
        if reads_lse(request):
            lse[:, tokens] = row_lse
        return out[:total], lse[:, :total]

    def _offsets(self, request: Request) -> dict[str, Any]:
        offsets = {"cu_seqlens_q": request.layout.cu_seqlens_q, "cu_seqlens_k": request.layout.cu_seqlens_k}
        return {**offsets, "max_seqlen_q": request.seqlen_q, "max_seqlen_k": _key_bound(request)}

    def _options(self, role: str, request: Request) -> dict[str, Any]:
        """The arguments that all five functions take."""
        bound, scores, slopes = _key_bound(request), request.scores, request.scores.alibi_slopes
        left, right = (side if side < bound else -1 for side in (request.mask.window_left, request.mask.window_right))
        if slopes is not None:
            slopes = compact(slopes.squeeze(0) if slopes.dim() == 2 else slopes, torch.float32)
            if reads_lse(request) and (left, right) == (-1, 0):
                # The causal kernel's bias shifts the LSE. A window that hides nothing gets the documented bias.
                left = bound - 1
        options = {"softmax_scale": scores.softmax_scale, "softcap": scores.softcap, "alibi_slopes": slopes}
        return options | self.package.window(role, left, right)


def _is_cached(facts: Facts) -> bool:
    layout = facts.layout
    return layout.cu_seqlens_q is None and (layout.from_cache or not is_dense(facts))


def _key_bound(call: AnyCall) -> int:
    """The length that FA2 compares a window with. In a varlen call we choose it, and it must cover the queries."""
    return call.capacity if call.layout.cu_seqlens_q is None else max(call.seqlen_k, call.seqlen_q)


def _needs_one_query_each(call: AnyCall) -> bool:
    """FA2 may turn the heads of a GQA group into rows, and leave cu_seqlens_q unread. Its paged LSE assumes as much."""
    scores = call.scores
    plain = not (0 <= call.mask.window_left < _key_bound(call) or scores.dropout_p or scores.alibi_slopes is not None)
    return call.seqlen_q == 1 and ((plain and call.heads > call.heads_k) or call.layout.block_table is not None)


def _clips_window(facts: AnyCall) -> bool:
    """FA2 drops a side that reaches the key length. If just one side is left, it sets the other to that length."""
    seqlen_k, right = facts.capacity, facts.mask.window_right
    if 0 <= right < seqlen_k or not seqlen_k:
        return False
    reach = facts.seqlen_q - 1  # from the first query's diagonal to the last key
    wanted = reach if right < 0 else min(right, reach)
    return wanted != (min(seqlen_k, reach) if 0 <= facts.mask.window_left < seqlen_k else reach)
