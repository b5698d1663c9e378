"""What FlashAttention-3's and vLLM's calls have in common: fp8 tensors, descales and `out=`."""

from typing import Any

import torch
from torch import Tensor

from ..append.op import attend_with_cache
from ..checks import FLOATS, check_device, check_scale, check_tensor, integer
from ..dispatch.fields import replaced
from ..dispatch.tensors import check_readable
from .arguments import checked_batch_size, packed_layout
from .outputs import check_output, fill
from .parts import Layout, Storage
from .request import Request

_FP8 = torch.float8_e4m3fn
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]  # of q, k and v


def attend_dialect(request: Request, descales: Descales, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Returns (out, lse). As upstream, the descale of a tensor that is not fp8 is ignored."""
    if request.k.dtype is _FP8 or request.v.dtype is _FP8:
        pairs = zip((request.q, request.k, request.v), descales, strict=True)
        request = _descale(_from_fp8(request), [descale if x.dtype is _FP8 else None for x, descale in pairs])
    if out is None:
        result = attend_with_cache(request)
        return result.out, result.lse
    check_output(out, request)
    result = attend_with_cache(request)
    return fill(out, result.out, request.layout.cu_seqlens_q, request.layout.seqused_q), result.lse


def layout_of(offsets_q: Any, offsets_k: Any, max_seqlen_q: Any, max_seqlen_k: Any, *others: Any) -> Layout[Tensor]:
    """`packed_layout` for FlashAttention-3 and 4, in which a bound counts only beside its offsets."""
    bounds = None if offsets_q is None else max_seqlen_q, None if offsets_k is None else max_seqlen_k
    return packed_layout(offsets_q, offsets_k, *bounds, *others)


def splits(num_splits: int) -> int:
    """A value below 1 becomes 0, which lets the backend choose."""
    count = num_splits if type(num_splits) is int else integer("num_splits", num_splits or 0)
    return count if count > 0 else 0


def scheduler_metadata(cache_seqlens: Tensor) -> Tensor:
    """Every backend plans its own work, so this holds no plan. Callers copy it into an int32 buffer."""
    check_tensor("cache_seqlens", cache_seqlens)
    return torch.zeros(1, dtype=torch.int32, device=cache_seqlens.device)


def _from_fp8(request: Request) -> Request:
    """k and v are read in place, as quantised tensors with a scale of 1. bf16 holds every fp8 value."""
    dtype, new = torch.bfloat16 if request.q.dtype is _FP8 else request.q.dtype, request.new
    for name, tokens, cache in ("k", new.k_new, request.k), ("v", new.v_new, request.v):
        # With a wider dtype, it would be unclear whether the tokens are already divided by the descale.
        if isinstance(tokens, Tensor) and tokens.dtype != cache.dtype:
            raise TypeError(f"{name} has dtype {tokens.dtype}; it must be that of {name}_cache, {cache.dtype}")
    all_fp8 = request.q.dtype is _FP8 and request.k.dtype is _FP8 and request.v.dtype is _FP8
    storage = Storage(
        _unit_scale(request.k), _unit_scale(request.v),
        fp8_q=all_fp8 and new.rotary_cos is None,  # rotated queries no longer fit fp8
    )  # fmt: skip
    given = {"q": request.q, "qv": request.qv, "k_new": new.k_new, "v_new": new.v_new}
    widened = {field: _widen(request.label(field), x, dtype) for field, x in given.items() if x is not None}
    return replaced(request, storage=storage, **widened)


def _widen(name: str, x: Any, dtype: torch.dtype) -> Any:
    if not isinstance(x, Tensor) or x.dtype is not _FP8:
        return x
    check_readable(name, x)
    return x.to(dtype)


def _unit_scale(stored: Tensor) -> Tensor | None:
    return torch.ones((), dtype=torch.float32, device=stored.device) if stored.dtype is _FP8 else None


def _descale(request: Request, descales: list[Tensor | None]) -> Request:
    if request.k.dim() < 3 or request.q.dim() < 3:
        return request  # the core's checks reject these, and say why
    shape = (checked_batch_size(request.q, request.layout.cu_seqlens_q), request.k.shape[-2])
    full = []
    for name, descale in zip(("q_descale", "k_descale", "v_descale"), descales, strict=True):
        if descale is not None:
            check_readable(name, descale)
            check_device(name, descale, request.q.device)
            if descale.shape != shape or descale.dtype not in FLOATS:
                check_scale(name, descale, shape)
                descale = descale.expand(shape)
        full.append(descale)
    q, k, v = full
    if q is not None and k is not None:
        k = q.to(torch.promote_types(q.dtype, torch.float32)) * k  # in 16 bits, the product may underflow
    return replaced(request, qk_descale=q if k is None else k, v_descale=v)
