"""From the many ways callers spell an option to one Request."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..checks import FLOATS, MAX_SEQLEN, check_offsets_shape, check_tensor, flag, integer, number
from ..dispatch.router import current_pin
from ..dispatch.tensors import autocast_dtype, autocast_to, check_readable, runs_eagerly
from .dropout import draw_seed
from .request import Request, batch_size

Window = tuple[int | None, int | None] | list[int] | Tensor | None
BlockSize = int | tuple[int, int] | list[int] | None


def make_request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    qv: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = None,
    attention_chunk: int = 0,
    softcap: float | None = 0.0,
    dropout_p: float | None = 0.0,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    block_size: BlockSize = None,
    num_splits: int = 0,
    deterministic: bool = False,
    needs_lse: bool = False,
    from_cache: bool = False,
    backend: str | None = None,
    autocast: bool = True,
    **fields: Any,
) -> Request:
    """`fields` go into the Request unchanged. With dropout, a seed is drawn unless they include one."""
    names = ("k_cache", "v_cache") if from_cache else ("k", "v")
    check_tensor("q", q)
    check_tensor(names[0], k)
    check_tensor(names[1], v)
    if autocast and (dtype := autocast_dtype(q)) is not None:
        if not from_cache and fields.get("block_table") is None:
            k, v = autocast_to(dtype, "k", k), autocast_to(dtype, "v", v)
        elif k.dtype in FLOATS[:3]:  # a cache is never cast: the other inputs take its dtype instead
            dtype = k.dtype
        q, qv = autocast_to(dtype, "q", q), autocast_to(dtype, "qv", qv)
    if dropout_p is not None and (dropout_p := number("dropout_p", dropout_p)):
        fields["dropout_p"] = dropout_p
        if "seed" not in fields:
            fields["seed"] = draw_seed(q.device)
    if block_size is not None:
        fields["block_q"], fields["block_k"] = _block_size(block_size, fields.get("block_indices") is not None)
    left, right = _window(window_size)
    return Request(
        q,
        k,
        v,
        qv,
        softmax_scale=_default_scale(q, qv) if softmax_scale is None else number("softmax_scale", softmax_scale),
        window_left=left,
        window_right=0 if flag("causal", causal) else right,
        attention_chunk=integer("attention_chunk", attention_chunk),
        softcap=0.0 if softcap is None else number("softcap", softcap),
        max_seqlen_q=_max_seqlen("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=_max_seqlen("max_seqlen_k", max_seqlen_k),
        num_splits=integer("num_splits", num_splits),
        deterministic=bool(deterministic),
        from_cache=from_cache,
        needs_lse=bool(needs_lse),
        backend=current_pin(backend),
        **fields,
    )


def unpack(name: str, packed: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """The parts of "qkv" or "kv", as views."""
    check_readable(name, packed)
    if packed.dim() != len(axes) + 3 or packed.shape[-3] != len(name):
        wanted = f"({', '.join(axes)}, {len(name)}, heads, head_dim)"
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; it must be {wanted}")
    if hasattr(packed, "device_mesh"):  # torch 2.6 cannot unbind a DTensor
        return tuple(part.squeeze(-3) for part in packed.split(1, -3))
    return packed.unbind(-3)


def checked_batch_size(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    """For a signature that needs the batch size before the request is checked."""
    check_tensor("q", q)
    if cu_seqlens_q is not None:
        check_tensor("cu_seqlens_q", cu_seqlens_q)
        check_offsets_shape("cu_seqlens_q", cu_seqlens_q)
    elif not q.dim():
        raise ValueError("q has shape (); it must be (batch, seqlen, heads, head_dim)")
    return batch_size(q, cu_seqlens_q)


def _default_scale(q: Tensor, qv: Any) -> float:
    head_dim = q.size(-1) if q.dim() else 0
    if isinstance(qv, Tensor) and qv.dim():
        head_dim = head_dim + qv.size(-1)
    if isinstance(head_dim, Tensor):  # as torch.jit.trace gives sizes
        head_dim = int(head_dim)
    return head_dim**-0.5 if head_dim else 1.0


def _window(window_size: Any) -> tuple[int, int]:
    if window_size is None or (type(window_size) is tuple and window_size == (-1, -1)):
        return -1, -1
    sides = window_size.tolist() if hasattr(window_size, "tolist") else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise ValueError(f"window_size is {window_size!r}; it must be a pair (left, right)")
    left, right = (-1 if side is None else integer("window_size", side) for side in sides)
    return left if 0 <= left < MAX_SEQLEN else -1, right if 0 <= right < MAX_SEQLEN else -1


def _max_seqlen(name: str, value: Any) -> int:
    if value is None or torch.jit.is_tracing():  # a trace would keep the example's bound for all later input
        return -1
    if isinstance(value, Tensor) and not _can_read(value):
        return -1  # the token count is a bound too, though it multiplies a kernel's grid by the batch
    bound = integer(name, value)
    if bound < 0:
        raise ValueError(f"{name} is {bound}; it must not be negative")
    return min(bound, MAX_SEQLEN)


def _can_read(x: Tensor) -> bool:
    """Whether x can be read on the host without breaking a compiled or a captured graph."""
    if is_compiling():
        return False
    return x.is_cpu or (runs_eagerly((x,)) and not (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def _block_size(block_size: Any, per_token: bool) -> tuple[int, int]:
    pair = isinstance(block_size, (tuple, list))
    if pair and (per_token or len(block_size) != 2):
        raise ValueError(f"block_size is {block_size!r}; it must be an int, or with block_mask a pair (q, k)")
    block_q, block_k = (integer("block_size", size) for size in (block_size if pair else (block_size, block_size)))
    if not (0 < block_q <= MAX_SEQLEN and 0 < block_k <= MAX_SEQLEN):
        raise ValueError(f"block_size is {block_size!r}; it must be from 1 to {MAX_SEQLEN}")
    return 0 if per_token else block_q, block_k
