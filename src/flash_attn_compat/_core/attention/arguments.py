"""From the many ways callers spell an option to one Request."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..checks import FLOATS, MAX_SEQLEN, check_offsets_shape, check_tensor, flag, integer, number
from ..dispatch import torch_private
from ..dispatch.cache import Cache
from ..dispatch.fields import replaced
from ..dispatch.router import current_pin
from ..dispatch.tensors import autocast_dtype, autocast_to, check_readable, runs_eagerly
from .dropout import draw_seed, repeatable_pin
from .parts import DENSE, NO_TOKENS, UNQUANTIZED, Layout, Mask, NewTokens, Options, Scores, Storage
from .request import Request, batch_size
from .transfers import remember, upload

Window = tuple[int | None, int | None] | list[int] | Tensor | None
BlockSize = int | tuple[int, int] | list[int] | None
Bound = int | Tensor | None
_Parts = tuple[Mask[Tensor], Scores[Tensor], Options]

_CONSTANTS = (bool, int, float, str)
_PARSED: Cache[_Parts] = Cache()


def make_request(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float | None = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = None,
    softcap: float | None = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    s_aux: Tensor | None = None, attn_mask: Tensor | None = None, attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None, tree_mask: Tensor | None = None,
    block_indices: Tensor | None = None, block_mask: Tensor | None = None, block_size: BlockSize = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None, backend: str | None = None,
    layout: Layout[Tensor] = DENSE, new: NewTokens = NO_TOKENS, qv: Tensor | None = None, attention_chunk: int = 0,
    num_splits: int = 0, needs_lse: bool = False, dialect: str = "", autocast: bool = True, **fields: Any,
) -> Request:  # fmt: skip
    """The arguments come in the order of `flash_attn_func`'s. `fields` go into the Request unchanged.

    With dropout, a seed is drawn unless they include one.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        for name, x in zip(("q", "k_cache", "v_cache") if layout.from_cache else "qkv", (q, k, v), strict=True):
            check_tensor(name, x)
    mask, scores, options = _parsed((
        dropout_p, _default_scale(q, qv) if softmax_scale is None else softmax_scale, softcap, causal,
        tuple(window_size) if type(window_size) is list else window_size, attention_chunk,
        block_size, block_indices is not None, deterministic, num_splits, needs_lse, current_pin(backend), dialect,
    ))  # fmt: skip
    if block_indices is not None or block_mask is not None:
        mask = replaced(mask, block_indices=block_indices, block_mask=block_mask)
    if attn_mask is not None or key_ranges is not None or tree_mask is not None:
        mask = replaced(mask, attn_mask=attn_mask, key_ranges=key_ranges, tree_mask=tree_mask)
    if alibi_slopes is not None or attn_bias is not None or s_aux is not None:
        scores = replaced(scores, alibi_slopes=alibi_slopes, attn_bias=attn_bias, s_aux=s_aux)
    if scores.dropout_p and "seed" not in fields:
        if backend is None:
            options = replaced(options, backend=repeatable_pin(q, options.backend))
        scores = replaced(scores, seed=draw_seed(q.device))
    storage = UNQUANTIZED if k_scale is None and v_scale is None else Storage(k_scale, v_scale)
    request = Request(q, k, v, qv, layout, mask, scores, storage, options, new)
    if fields:
        request = replaced(request, **fields)
    dtype = autocast_dtype(q) if autocast else None
    return request if dtype is None else _cast(request, dtype)


def packed_layout(
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, max_seqlen_q: Bound, max_seqlen_k: Bound,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None, cache_leftpad: Tensor | None = None,
    cache_batch_idx: Tensor | None = None, block_table: Tensor | None = None, from_cache: bool = False,
) -> Layout[Tensor]:  # fmt: skip
    return Layout(
        cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, cache_leftpad, cache_batch_idx, block_table,
        _max_seqlen("max_seqlen_q", max_seqlen_q), _max_seqlen("max_seqlen_k", max_seqlen_k), from_cache,
    )  # fmt: skip


def cache_layout(
    q: Tensor, cache_seqlens: Any, cache_leftpad: Tensor | None, cache_batch_idx: Tensor | None,
    block_table: Tensor | None, cu_seqlens_q: Tensor | None = None, max_seqlen_q: Bound = None,
) -> Layout[Tensor]:  # fmt: skip
    if not (cache_seqlens is None or (isinstance(cache_seqlens, Tensor) and cache_seqlens.ndim)):
        cache_seqlens = _one_length_each(cache_seqlens, q, checked_batch_size(q, cu_seqlens_q))
    bound = -1 if cu_seqlens_q is None else _max_seqlen("max_seqlen_q", max_seqlen_q)
    return Layout(cu_seqlens_q, None, None, cache_seqlens, cache_leftpad, cache_batch_idx, block_table, bound, -1, True)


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


def _parsed(given: tuple[Any, ...]) -> _Parts:
    """Options are parsed once. A tensor may be refilled and a list changed, so those are parsed every time."""
    if is_compiling():
        return _parse(*given)
    try:
        return _PARSED[given]
    except (KeyError, TypeError):
        pass
    parts = _parse(*given)
    return _PARSED.keep(given, parts) if _is_constant(given) else parts


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else value is None or type(value) in _CONSTANTS


def _parse(
    dropout_p: Any, softmax_scale: Any, softcap: Any, causal: Any, window_size: Any, attention_chunk: Any,
    block_size: Any, per_token: bool, deterministic: Any, num_splits: Any, needs_lse: Any, pin: str, dialect: str,
) -> _Parts:  # fmt: skip
    left, right = _window(window_size)
    block_q, block_k = (0, 0) if block_size is None else _block_size(block_size, per_token)
    mask: Mask[Tensor] = Mask(
        window_left=left, window_right=0 if flag("causal", causal) else right,
        attention_chunk=integer("attention_chunk", attention_chunk), block_q=block_q, block_k=block_k,
    )  # fmt: skip
    scores: Scores[Tensor] = Scores(
        softmax_scale=number("softmax_scale", softmax_scale),
        softcap=0.0 if softcap is None else number("softcap", softcap),
        dropout_p=0.0 if dropout_p is None else number("dropout_p", dropout_p),
    )
    options = Options(
        needs_lse=bool(needs_lse), deterministic=bool(deterministic), num_splits=integer("num_splits", num_splits),
        backend=pin, dialect=dialect,
    )  # fmt: skip
    return mask, scores, options


def _cast(request: Request, dtype: torch.dtype) -> Request:
    """For autocast. A cache is never cast: the other inputs take its dtype instead."""
    k, v, new = request.k, request.v, request.new
    if not request.layout.from_cache and request.layout.block_table is None:
        k, v = autocast_to(dtype, "k", k), autocast_to(dtype, "v", v)
    elif k.dtype in FLOATS[:3]:
        dtype = k.dtype
    if new.k_new is not None:
        new = replaced(new, k_new=autocast_to(dtype, "k", new.k_new), v_new=autocast_to(dtype, "v", new.v_new))
    q, qv = autocast_to(dtype, "q", request.q), autocast_to(dtype, "qv", request.qv)
    return Request(q, k, v, qv, request.layout, request.mask, request.scores, request.storage, request.options, new)


def _one_length_each(cache_seqlens: Any, q: Tensor, batch: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        check_readable("cache_seqlens", cache_seqlens)
        return cache_seqlens.expand(batch)
    keeps_copy = not q.is_cpu and runs_eagerly((q,))  # so that a backend need not download what the host already has
    if isinstance(cache_seqlens, (list, tuple)):
        listed = [integer("cache_seqlens", length) for length in cache_seqlens]
        values = torch.tensor(listed, dtype=torch.int64, device="cpu" if keeps_copy else q.device)
        return remember(upload(values, q.device), values) if keeps_copy else values
    length = integer("cache_seqlens", cache_seqlens)
    if not 0 <= length <= MAX_SEQLEN:
        raise ValueError(f"cache_seqlens is {length}; it must be from 0 to {MAX_SEQLEN}")
    lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    return remember(lengths, torch.full((batch,), length, dtype=torch.int32, device="cpu")) if keeps_copy else lengths


def _default_scale(q: Tensor, qv: Any) -> float:
    shape = () if q.is_nested else q.shape
    head_dim = shape[-1] if shape else 0
    if qv is not None and isinstance(qv, Tensor) and qv.dim():
        head_dim = head_dim + qv.size(-1)
    if type(head_dim) is Tensor:  # as torch.jit.trace gives sizes
        head_dim = int(head_dim)
    return head_dim**-0.5 if head_dim else 1.0


def _window(window_size: Any) -> tuple[int, int]:
    if window_size is None:
        return -1, -1
    sides = window_size.tolist() if hasattr(window_size, "tolist") else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise ValueError(f"window_size is {window_size!r}; it must be a pair (left, right)")
    left, right = (-1 if side is None else integer("window_size", side) for side in sides)
    return left if 0 <= left < MAX_SEQLEN else -1, right if 0 <= right < MAX_SEQLEN else -1


def _max_seqlen(name: str, value: Any) -> int:
    if value is None or torch_private.is_jit_tracing():  # a trace would keep the example's bound for all later input
        return -1
    if type(value) is int and 0 <= value <= MAX_SEQLEN:
        return value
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
