"""From the many ways callers spell an option to one Request."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from ..checks import MAX_SEQLEN, check_tensor, integer, number
from ..dispatch.router import current_pin
from .dropout import draw_seed
from .request import Request, named

_NO_WINDOW = (-1, -1)
Window = tuple[int | None, int | None] | list[int] | Tensor | None
BlockSize = int | tuple[int, int] | list[int] | None


def make_request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float | None = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = None,
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    s_aux: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: BlockSize = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    backend: str | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    block_table: Tensor | None = None,
    from_cache: bool = False,
    seqused_k: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    num_splits: int = 0,
    needs_lse: bool = False,
    qv: Tensor | None = None,
    attention_chunk: int = 0,
    seqused_q: Tensor | None = None,
    qk_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    seed: Tensor | None = None,
    needs_dropout_mask: bool = False,
    needs_grad: bool = False,
    autocast: bool = True,
    draws_seed: bool = True,  # a backward pass must be given the forward pass's
) -> Request:
    """Up to `backend`, the arguments are in `flash_attn_func`'s order, so that its kin can pass them by position.

    Keyword-only arguments, or **fields, would each double this function's time. So would a call with keywords
    and more than 30 arguments, counting a keyword as two, for which CPython builds a dictionary.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        for name, value in ("q", q), ("k", k), ("v", v):
            check_tensor(f"{name}_cache" if name != "q" and from_cache else name, value)
    if autocast and _is_any_autocast_enabled():
        cached = from_cache or block_table is not None
        q, qv = autocast_to(q, k if cached else None), autocast_to(qv, k if cached else None)
        k, v = (k, v) if cached else (autocast_to(k), autocast_to(v))
    left = right = -1
    if window_size is not None and (type(window_size) is not tuple or window_size != _NO_WINDOW):
        left, right = _window(window_size)
    dropout_p = number("dropout_p", dropout_p) if dropout_p else 0.0
    if dropout_p and draws_seed:
        seed = draw_seed(q.device)
    block_q, block_k = (0, 0) if block_size is None else _block_size(block_size, block_indices is not None)
    if softmax_scale is None:
        shape = q.shape
        head_dim = shape[-1] if shape else 0
        if qv is not None and isinstance(qv, Tensor):
            head_dim += qv.shape[-1]
        softmax_scale = head_dim**-0.5 if head_dim else 1.0
    elif type(softmax_scale) is not float:
        softmax_scale = number("softmax_scale", softmax_scale)
    fields = (
        q, k, v, qv, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, cache_leftpad, cache_batch_idx, block_table,
        k_scale, v_scale, qk_descale, v_descale, alibi_slopes, s_aux, block_indices, block_mask, seed,
        softmax_scale, left, 0 if causal else right, attention_chunk,
        number("softcap", softcap) if softcap else 0.0, dropout_p,
        -1 if max_seqlen_q is None else _max_seqlen("max_seqlen_q", max_seqlen_q),
        -1 if max_seqlen_k is None else _max_seqlen("max_seqlen_k", max_seqlen_k),
        block_q, block_k, num_splits, deterministic, from_cache, needs_lse, needs_dropout_mask, needs_grad,
        current_pin(backend),
    )  # fmt: skip
    return named(Request, fields)


def unpack(name: str, packed: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """The parts of "qkv" or "kv", as views."""
    check_tensor(name, packed)
    if packed.dim() != len(axes) + 3 or packed.shape[-3] != len(name):
        wanted = f"({', '.join(axes)}, {len(name)}, heads, head_dim)"
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; it must be {wanted}")
    if hasattr(packed, "device_mesh"):  # torch 2.6 cannot unbind a DTensor
        return tuple(part.squeeze(-3) for part in packed.split(1, -3))
    return packed.unbind(-3)


def _window(window_size: Any) -> tuple[int, int]:
    sides = window_size.tolist() if hasattr(window_size, "tolist") else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise ValueError(f"window_size is {window_size!r}; it must be a pair (left, right)")
    left, right = (-1 if side is None else integer("window_size", side) for side in sides)
    return left if 0 <= left < MAX_SEQLEN else -1, right if 0 <= right < MAX_SEQLEN else -1


def _max_seqlen(name: str, value: Any) -> int:
    if type(value) is int and 0 <= value <= MAX_SEQLEN:
        return value
    if isinstance(value, Tensor) and (is_compiling() or value.device.type != "cpu"):
        return -1  # reading it would stall the device or break the graph, and the token count is a bound too
    bound = integer(name, value)
    if bound < 0:
        raise ValueError(f"{name} is {bound}; it must not be negative")
    return min(bound, MAX_SEQLEN)


def _block_size(block_size: Any, per_token: bool) -> tuple[int, int]:
    pair = isinstance(block_size, (tuple, list))
    if pair and (per_token or len(block_size) != 2):
        raise ValueError(f"block_size is {block_size!r}; it must be an int, or with block_mask a pair (q, k)")
    block_q, block_k = (integer("block_size", size) for size in (block_size if pair else (block_size, block_size)))
    if not (0 < block_q <= MAX_SEQLEN and 0 < block_k <= MAX_SEQLEN):
        raise ValueError(f"block_size is {block_size!r}; it must be from 1 to {MAX_SEQLEN}")
    return 0 if per_token else block_q, block_k


def autocast_to(x: Any, cache: Tensor | None = None) -> Any:
    """Cast as PyTorch's attention does under autocast. A cache is never copied: the other inputs follow it instead."""
    castable = (torch.float16, torch.bfloat16, torch.float32)
    if not (isinstance(x, Tensor) and x.dtype in castable):
        return x
    # torch 2.6 cannot compile the question. Of the devices that a compiler meets, only meta has no autocast.
    available = not x.is_meta if is_compiling() else torch.amp.is_autocast_available(x.device.type)
    if not (available and torch.is_autocast_enabled(x.device.type)):
        return x
    if cache is not None and cache.dtype in castable:
        return x.to(cache.dtype)
    return x.to(torch.get_autocast_dtype(x.device.type))
