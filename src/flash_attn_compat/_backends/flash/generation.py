"""What the three generations share: putting a call into the form that their kernels take, and the result into ours."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..._core.attention.backend import Kernel
from ..._core.attention.features import FEATURES, features_of
from ..._core.attention.parts import NewTokens
from ..._core.attention.request import AnyCall, Facts, Gradients, Request, Result
from ..._core.dispatch.fields import mapped, replaced
from ..common.layouts import is_dense, normalized
from ..common.results import finished, finished_gradients
from ..common.tensors import aligned, compact, is_aligned, round_up, widened
from .packages import Gpu, Package

COMMON_FEATURES = frozenset(
    {"varlen", "causal", "window", "gqa", "head_dim_v", "softcap", "sinks", "lse", "backward", "deterministic"}
    | {"seqused_k", "batch_idx", "paged"}
)


@dataclass(frozen=True)
class Generation(Kernel):
    """One generation of flash-attn, for the calls that have these facts, apart from lengths in the same regime."""

    facts: Facts
    gpu: Gpu
    package: Package

    # What each generation defines.

    name: ClassVar[str]
    features: ClassVar[frozenset[str]]

    @staticmethod
    def load() -> Package:
        """Raises Unusable."""
        raise NotImplementedError

    @staticmethod
    def runs_on(gpu: Gpu) -> bool:
        raise NotImplementedError

    @staticmethod
    def regime(call: AnyCall) -> tuple[bool, ...]:
        """What `limits` and `takes_tokens` ask of the lengths."""
        return (call.seqlen_q == 1,)

    def limits(self) -> Iterator[str]:
        """Reasons to decline, beyond the features. Each follows the generation's name in a sentence."""
        raise NotImplementedError

    def head_dims(self) -> tuple[int, int] | None:
        """The nearest sizes of K's and V's heads that have a kernel. Zeros pad a call up to them."""
        size = round_up(max(self.facts.head_dim, self.facts.head_dim_v), 8)
        return (size, size) if size <= 256 else None

    def native_fields(self) -> tuple[str, ...]:
        """Which of the sinks and the descales the kernel applies itself."""
        return ()

    def takes_tokens(self, new: NewTokens) -> bool:
        """Whether the kernel can append such tokens, beyond the conditions in `appends`."""
        return False

    def run_forward(self, request: Request, new: NewTokens) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output, the LSE and dropout's state, as `finished` takes them."""
        raise NotImplementedError

    def run_backward(self, request: Request, lse: Tensor, **tensors: Tensor) -> None:
        """`tensors` are q, k, v, out and dout, and dq, dk and dv to fill."""
        raise NotImplementedError

    # What they share.

    def declines(self) -> list[str]:
        facts, padded = self.facts, self.head_dims()
        reasons = [f"does not support {FEATURES[x].title}" for x in features_of(facts) if x not in self.features]
        sizes = facts.head_dim, facts.head_dim_v
        if padded is None:
            reasons.append(f"has no kernel for head sizes {sizes} on {self.gpu}")
        elif padded != sizes and facts.layout.block_table is not None:
            reasons.append(f"needs head sizes {padded}, and padding {sizes} would copy the whole pool of pages")
        return [*reasons, *self.limits()]

    def forward(self, request: Request) -> Result:
        rest = replaced(request, **dict.fromkeys(self.native_fields()))  # what is left for us to apply
        return finished(rest, *self.run_forward(self._adapted(request), mapped(request.new, _adapted_token)))

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        call = self._adapted(request)
        out, dout = (aligned(widened(x, call.head_dim_v)) for x in (out, dout))
        new = torch.empty_like if is_dense(call) else torch.zeros_like
        dq, dk, dv = (new(x, memory_format=torch.contiguous_format) for x in (call.q, call.k, call.v))
        self.run_backward(call, lse.contiguous(), q=call.q, k=call.k, v=call.v, out=out, dout=dout, dq=dq, dk=dk, dv=dv)
        return finished_gradients(request, dq, dk, dv)

    def appends(self, request: Request) -> bool:
        new = request.new
        return self.takes_tokens(new) and self._stores_every_token(request, new) and _takes_rotary(request, new)

    def zeroed_output(self, request: Request) -> Tensor | None:
        """For a kernel that takes a tensor to write into, and skips padding tokens."""
        return request.q.new_zeros(request.out_shape) if request.has_padding else None

    def _adapted(self, request: Request) -> Request:
        request, sizes = normalized(request), self.head_dims()
        assert sizes is not None
        widths = {"q": sizes[0], "k": sizes[0], "v": sizes[1]} | ({} if request.qv is None else {"qv": sizes[1]})
        tensors = {field: aligned(widened(getattr(request, field), n)) for field, n in widths.items()}
        return replaced(request, **tensors)

    def _stores_every_token(self, request: Request, new: NewTokens) -> bool:
        """The kernels store only the tiles of keys that some query sees, and must get the cache itself, not a copy."""
        is_local = request.mask.window_left >= 0 or request.mask.attention_chunk
        hides_keys = is_local and new.k_new.shape[-3] > request.q.shape[-3]
        # A sequence without queries gets no tile. With one set of offsets for both, it has no new keys either.
        same_lengths = request.layout.cu_seqlens_q is new.cu_seqlens_k_new and request.layout.seqused_q is None
        unpadded = self.head_dims() == (request.head_dim, request.head_dim_v)
        in_place = unpadded and is_aligned(request.k) and is_aligned(request.v)
        fits = request.seqlen_q <= request.capacity and 0 not in new.k_new.shape
        return in_place and fits and same_lengths and not hides_keys


def _takes_rotary(request: Request, new: NewTokens) -> bool:
    if new.rotary_cos is None or new.rotary_sin is None:
        return True
    positions, angles = new.rotary_cos.shape
    same_dtype = new.rotary_cos.dtype == new.rotary_sin.dtype == request.q.dtype
    return same_dtype and angles > 0 and angles % 8 == 0 and positions >= request.capacity


def _adapted_token(field: str, x: Tensor) -> Tensor:
    x = x.contiguous() if field.startswith("rotary") else x
    return aligned(x) if x.is_floating_point() else compact(x)
