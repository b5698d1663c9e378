"""What the three generations share: putting a call into the form that their kernels take, and the result into ours."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...core.attention.backend import Kernel
from ...core.attention.features import FEATURES
from ...core.attention.new_tokens import NewTokens
from ...core.attention.request import Facts, Gradients, Request, Result
from ...core.attention.sequences import INDEX_FIELDS, padding_of
from ...core.attention.sinks import fold_sinks
from .calls import NO_TOKENS, prepare
from .packages import Gpu, Package

COMMON_FEATURES = frozenset(
    {"varlen", "causal", "window", "gqa", "head_dim_v", "softcap", "sinks", "lse", "backward", "deterministic"}
    | {"seqused_k", "batch_idx", "paged"}
)
_INDICES = (*INDEX_FIELDS, "block_table")


class Generation(Kernel):
    """The class is a generation's table of capabilities. An instance is its kernel for calls with the same facts."""

    name: ClassVar[str]
    features: ClassVar[frozenset[str]]
    has_sinks: ClassVar[bool] = False

    @staticmethod
    def load() -> Package:
        """Raises Unusable."""
        raise NotImplementedError

    @staticmethod
    def runs_on(gpu: Gpu) -> bool:
        raise NotImplementedError

    @staticmethod
    def limits(facts: Facts, gpu: Gpu, package: Package) -> Iterator[str]:
        """Reasons to decline, beyond the features. Each follows the generation's name in a sentence."""
        raise NotImplementedError

    @staticmethod
    def head_dims(facts: Facts, gpu: Gpu, package: Package) -> tuple[int, int] | None:
        """The nearest sizes of K's and V's heads that have a kernel. Zeros pad a call up to them."""
        size = round_up(max(facts.head_dim, facts.head_dim_v))
        return (size, size) if size <= 256 else None

    @classmethod
    def declines(cls, facts: Facts, features: list[str], gpu: Gpu, package: Package) -> list[str]:
        reasons = [f"does not support {FEATURES[name].title}" for name in features if name not in cls.features]
        sizes, padded = (facts.head_dim, facts.head_dim_v), cls.head_dims(facts, gpu, package)
        if padded is None:
            reasons.append(f"has no kernel for head sizes {sizes} on {gpu}")
        elif padded != sizes and facts.block_table is not None:
            reasons.append(f"needs head sizes {padded}, and padding {sizes} would copy the whole pool of pages")
        return [*reasons, *cls.limits(facts, gpu, package)]

    def __init__(self, facts: Facts, gpu: Gpu, package: Package) -> None:
        self.facts, self.package = facts, package
        self.sizes = self.head_dims(facts, gpu, package) or (0, 0)
        self.pads = self.sizes != (facts.head_dim, facts.head_dim_v)
        self.out_like_q = self.sizes[0] == self.sizes[1]
        self.folds_sinks = facts.s_aux is not None and not self.has_sinks
        self.returns_lse = facts.needs_lse or facts.needs_grad
        self.reads_lse = self.returns_lse or self.folds_sinks
        self.has_padding = facts.cu_seqlens_q is not None or facts.seqused_q is not None

        paged, table = facts.block_table is not None, facts.block_table or facts.k
        self.gathers_rows = paged and facts.cache_batch_idx is not None
        self.trims_rows = facts.cache_batch_idx is None and (paged or facts.cu_seqlens_k is None)
        self.trims_rows &= table.shape[0] > facts.batch
        self.needs_lengths = (paged or facts.cache_leftpad is not None) and facts.seqused_k is None
        self.drops_offsets = paged and facts.cu_seqlens_k is not None

        given = [(Request._fields.index(name), spec) for name in _INDICES if (spec := getattr(facts, name))]
        self.index_places = [place for place, _ in given]

        # A subclass may change these.
        self.masks_out = False  # whether the vendor leaves padding rows of out unwritten
        self.masks_lse = self.has_padding
        self.masks_gradients = False
        self.brings_out = False  # whether the vendor's function takes a tensor of zeros to write into
        self.adapts = False  # whether run_forward does more than call_forward
        self.configure(gpu)
        self.rewrites = self.pads or self.gathers_rows or self.trims_rows or self.needs_lengths or self.drops_offsets
        # Trimming spare rows, as most calls over a cache do, changes no stride or dtype.
        new_tensors = self.pads or self.gathers_rows or self.needs_lengths
        self.converts = new_tensors or facts.qv is not None or any(spec.dtype != torch.int32 for _, spec in given)
        self.finishes = self.pads or self.reads_lse or self.masks_out
        self.direct = not (self.rewrites or self.converts or self.adapts or self.finishes)
        self.aligned_strides: tuple[tuple[int, ...], ...] = ()  # of q, k and v, when they last passed
        self.aligned_new_strides: tuple[tuple[int, ...], ...] = ()

    def configure(self, gpu: Gpu) -> None:
        """Settle all that the facts decide, so that a call only passes tensors."""
        raise NotImplementedError

    def bind_forward(self, role: str, fields: dict[str, str], options: dict[str, Any]) -> None:
        self.call_forward = prepare(self.package.functions[role], self.package.parameters[role], fields, options)

    def run_forward(self, request: Request, new: NewTokens) -> tuple[Any, ...]:
        """(out, lse, seed). With `reads_lse`, the LSE is in our layout, and -inf where a query sees no key."""
        raise NotImplementedError

    def run_backward(self, request: Request, **tensors: Tensor) -> tuple[Tensor, ...]:
        """`tensors` are q, k, v, out, dout and lse. Returns dq, dk and dv."""
        raise NotImplementedError

    def forward(self, request: Request, new: NewTokens = NO_TOKENS) -> Result:
        fits = self._fits(request)
        if fits and self.direct:
            out = self.call_forward(request, new, self.zeros(request.q) if self.brings_out else None)[0]
            return Result(out.contiguous(), None, None)
        if self.rewrites:
            request = self._rewrite(request)
        if self.converts or not fits:
            request = _converted(request)
        out, lse, seed = self.run_forward(request, new)
        if self.finishes:
            out, lse = self._finish(request, out, lse)
        return Result(out.contiguous(), lse if self.returns_lse else None, seed)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        call = _converted(self._rewrite(request) if self.rewrites else request)
        if self.pads:
            out, dout = _pad(out, self.sizes[1]), _pad(dout, self.sizes[1])
        tensors = {"q": call.q, "k": call.k, "v": call.v, "out": aligned(out), "dout": aligned(dout)}
        dq, dk, dv = self.run_backward(call, lse=lse.contiguous(), **tensors)
        if self.masks_gradients:
            dq.masked_fill_(padding_of(dq, request.cu_seqlens_q)[..., None, None], 0)
            unused = padding_of(dk, request.cu_seqlens_k)[..., None, None]
            dk, dv = dk.masked_fill_(unused, 0), dv.masked_fill_(unused, 0)
        if self.pads:
            sizes = (dq, request.head_dim), (dk, request.head_dim), (dv, request.head_dim_v)
            dq, dk, dv = (x.narrow(-1, 0, size).contiguous() for x, size in sizes)
        return Gradients(dq, dk, dv)

    def zeros(self, q: Tensor) -> Tensor:
        """An output whose padding the kernel may leave unwritten."""
        if self.out_like_q and q.is_contiguous():
            return torch.zeros_like(q)  # in two thirds of the time
        return q.new_zeros(*q.shape[:-1], self.sizes[1])

    def gradient_buffers(self, tensors: dict[str, Tensor], zeroed: bool) -> dict[str, Tensor]:
        new = torch.zeros_like if zeroed else torch.empty_like
        return {f"d{name}": new(tensors[name], memory_format=torch.contiguous_format) for name in "qkv"}

    def fuses(self, new: NewTokens) -> bool:
        """Whether the vendor's kernel appends such tokens itself."""
        return False

    def can_append(self, new: NewTokens) -> bool:
        """The conditions for `fuses` that FA2 and FA3 share."""
        facts = self.facts
        if self.pads or facts.seqlen_q > facts.capacity or 0 in new.k_new.shape:
            return False
        # The kernels store only the tiles of keys that some query sees.
        if (facts.window_left >= 0 or facts.attention_chunk) and new.k_new.shape[-3] > facts.q.shape[-3]:
            return False
        if new.rotary_cos is None or new.rotary_sin is None:
            return True
        positions, angles = new.rotary_cos.shape
        same_dtype = new.rotary_cos.dtype == new.rotary_sin.dtype == facts.q.dtype
        return same_dtype and angles > 0 and angles % 8 == 0 and positions >= facts.capacity

    def append_and_forward(self, request: Request, new: NewTokens) -> Result | None:
        """None if the kernel would miss some of the new tokens, or would write them to a copy of the cache."""
        if not self.fuses(new):
            return None
        k, v, offsets = new.k_new, new.v_new, new.cu_seqlens_k_new
        # A sequence without queries gets no tile to store its keys. With one set of offsets, it has no keys either.
        ragged = self.has_padding or offsets is not None
        if ragged and (request.cu_seqlens_q is not offsets or request.seqused_q is not None):
            return None
        fits = self._fits(request)
        if not (fits or (is_aligned(request.k) and is_aligned(request.v))):
            return None
        strides, shifted = (k.stride(), v.stride()), (k.storage_offset() | v.storage_offset()) % 8
        if ragged or shifted or strides != self.aligned_new_strides or new.rotary_cos is not None:
            new = NewTokens(
                aligned(k), aligned(v), _indices(offsets), _rotary_table(new.rotary_cos),
                _rotary_table(new.rotary_sin), _indices(new.rotary_seqlens), new.rotary_interleaved,
            )  # fmt: skip
            self.aligned_new_strides = new.k_new.stride(), new.v_new.stride()
        if fits and self.direct and not ragged:
            return Result(self.call_forward(request, new, None)[0].contiguous(), None, None)
        return self.forward(request, new)

    def _fits(self, request: Request) -> bool:
        """Whether the kernels can read q, k, v and the indices where they lie. The facts do not hold that."""
        q, k, v = request.q, request.k, request.v
        if (strides := (q.stride(), k.stride(), v.stride())) != self.aligned_strides:
            if not (is_aligned(q) and is_aligned(k) and is_aligned(v)):
                return False
            self.aligned_strides = strides
        for place in self.index_places:
            if request[place].stride()[-1] != 1:  # type: ignore[union-attr]
                return False
        return not (q.storage_offset() | k.storage_offset() | v.storage_offset()) % 8  # type: ignore[operator]

    def _rewrite(self, request: Request) -> Request:
        changes: dict[str, Any] = {}
        k, v, table, batch = request.k, request.v, request.block_table, request.batch
        if table is not None and self.gathers_rows:
            changes.update(block_table=table[request.cache_batch_idx], cache_batch_idx=None)
        elif table is not None and self.trims_rows:
            changes["block_table"] = table[:batch]
        elif self.trims_rows:
            k, v = k[:batch], v[:batch]
        if self.needs_lengths and request.cu_seqlens_k is None:
            changes["seqused_k"] = torch.full((batch,), request.capacity, dtype=torch.int32, device=k.device)
        elif self.needs_lengths and request.cu_seqlens_k is not None:
            changes["seqused_k"] = request.cu_seqlens_k.diff()
        if self.drops_offsets:
            changes["cu_seqlens_k"] = None
        if self.pads:
            changes["q"], k, v = _pad(request.q, self.sizes[0]), _pad(k, self.sizes[0]), _pad(v, self.sizes[1])
            if request.qv is not None:
                changes["qv"] = _pad(request.qv, self.sizes[1])
        return request._replace(k=k, v=v, **changes)

    def _finish(self, request: Request, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        if self.pads:
            out = out.narrow(-1, 0, self.facts.head_dim_v)
        masks_lse = self.reads_lse and (self.masks_lse or (self.has_padding and self.folds_sinks))
        if masks_lse or self.masks_out:
            padding = padding_of(out, request.cu_seqlens_q, request.seqused_q)
        if self.masks_out:
            out.masked_fill_(padding[..., None, None], 0)
        if masks_lse:
            lse.masked_fill_(padding.unsqueeze(-2), -torch.inf)
        if self.folds_sinks and request.s_aux is not None:
            out, lse = fold_sinks(out, lse, request.s_aux)
            if masks_lse:  # padding has no sink
                lse.masked_fill_(padding.unsqueeze(-2), -torch.inf)
        return out, lse


def round_up(size: int) -> int:
    return -(-size // 8) * 8


def is_aligned(x: Tensor) -> bool:
    """The kernels load 16 bytes at a time, and check only the last stride."""
    strides = x.stride()
    return strides[-1] == 1 and not (x.storage_offset() | strides[0] | strides[1] | strides[-2]) % 8


def aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def _converted(request: Request) -> Request:
    """With tensors that the kernels take."""
    changes: dict[str, Any] = {name: _indices(x) for name in _INDICES if (x := getattr(request, name)) is not None}
    qv = None if request.qv is None else aligned(request.qv)
    return request._replace(q=aligned(request.q), k=aligned(request.k), v=aligned(request.v), qv=qv, **changes)


def _indices(x: Tensor | None) -> Tensor | None:
    if x is None or (x.dtype is torch.int32 and x.stride(-1) == 1):
        return x
    return x.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def _rotary_table(x: Tensor | None) -> Tensor | None:
    if x is None or (x.is_contiguous() and not x.storage_offset() % 8):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _pad(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else torch.nn.functional.pad(x, (0, size - x.shape[-1]))
