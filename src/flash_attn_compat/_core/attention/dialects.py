"""What FlashAttention-3's and vLLM's calls have in common: fp8 tensors, descales and `out=`."""

from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, check_device, check_scale, check_tensor, integer
from ..dispatch.fields import replaced
from ..dispatch.tensors import check_readable
from .arguments import checked_batch_size
from .kv_cache import attend_with_cache
from .new_tokens import NewTokens
from .op import ATTENTION
from .outputs import check_output
from .request import Request

_FP8 = torch.float8_e4m3fn
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]  # of q, k and v


def attend_dialect(
    request: Request, descales: Descales, new: NewTokens | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Returns (out, lse)."""
    if request.k.dtype is _FP8 or request.v.dtype is _FP8:
        request, new = _from_fp8(request, new)
    if any(descale is not None for descale in descales):
        request = _descale(request, descales)
    if out is not None:
        check_output(out, request, new)
    result = ATTENTION.run(request) if new is None else attend_with_cache(request, new)
    return result.out if out is None else out.copy_(result.out), result.lse


def splits(num_splits: int) -> int:
    """A value below 1 becomes 0, which lets the backend choose."""
    return max(integer("num_splits", num_splits), 0) if num_splits else 0


def scheduler_metadata(cache_seqlens: Tensor) -> Tensor:
    """Every backend plans its own work, so this holds no plan. Callers copy it into an int32 buffer."""
    check_tensor("cache_seqlens", cache_seqlens)
    return torch.zeros(1, dtype=torch.int32, device=cache_seqlens.device)


def _from_fp8(request: Request, new: NewTokens | None) -> tuple[Request, NewTokens | None]:
    """k and v are read in place, as quantised tensors with a scale of 1. bf16 holds every fp8 value."""
    dtype = torch.bfloat16 if request.q.dtype is _FP8 else request.q.dtype
    if new is not None:
        for name, tokens, cache in ("k", new.k_new, request.k), ("v", new.v_new, request.v):
            # With a wider dtype, it would be unclear whether the tokens are already divided by the descale.
            if isinstance(tokens, Tensor) and tokens.dtype != cache.dtype:
                raise TypeError(f"{name} has dtype {tokens.dtype}; it must be that of {name}_cache, {cache.dtype}")
        new = replaced(new, **{field: _widen(request.label(field), x, dtype) for field, x in new.tensors().items()})
    all_fp8 = request.q.dtype is _FP8 and request.k.dtype is _FP8 and request.v.dtype is _FP8
    request = replaced(
        request, q=_widen("q", request.q, dtype), qv=_widen(request.label("qv"), request.qv, dtype),
        k_scale=_unit_scale(request.k), v_scale=_unit_scale(request.v),
        fp8_q=all_fp8 and (new is None or new.rotary_cos is None),  # rotated queries no longer fit fp8
    )  # fmt: skip
    return request, new


def _widen(name: str, x: Any, dtype: torch.dtype) -> Any:
    if not isinstance(x, Tensor) or x.dtype is not _FP8:
        return x
    check_readable(name, x)
    return x.to(dtype)


def _unit_scale(stored: Tensor) -> Tensor | None:
    return torch.ones((), dtype=torch.float32, device=stored.device) if stored.dtype is _FP8 else None


def _descale(request: Request, descales: Descales) -> Request:
    if request.k.dim() < 3 or request.q.dim() < 3:
        return request  # the core's checks reject these, and say why
    shape = (checked_batch_size(request.q, request.cu_seqlens_q), request.k.shape[-2])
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
