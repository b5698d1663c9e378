"""Appending to a KV cache: a mutating step of its own, which checks the whole call before it writes."""

from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .arguments import integer
from .attention import admit, attend, sharding_of
from .checks import FLOATS, INDICES, MAX_SEQLEN, check_device, check_dtype, check_shape
from .library import define, runs_eagerly, schema_of
from .ops import interceptors
from .plans import check_tensor, check_tensors, plan
from .quantization import QUANTIZED, encode, fit_scale, unpacked_shape
from .request import TENSOR_FIELDS, Facts, Request, Result, Spec
from .rotary import rotate
from .sequences import key_slots, locate_tokens, read_in_range, read_offsets, sequences


class NewTokens(NamedTuple):
    k_new: Tensor  # (B, new, Hk, D), or (total_new, Hk, D) with cu_seqlens_k_new
    v_new: Tensor
    cu_seqlens_k_new: Tensor | None = None
    rotary_cos: Tensor | None = None  # (positions, rotary_dim / 2)
    rotary_sin: Tensor | None = None
    rotary_seqlens: Tensor | None = None  # (B,) the first new position; by default the first new slot
    rotary_interleaved: bool = True


class AppendingKernel(Protocol):
    """What a Kernel may add, if its vendor appends, rotates and attends in one call."""

    facts: Facts

    def fuses(self, new: NewTokens) -> bool:
        """Whether it takes such tokens, given as Specs. The answer is cached."""
        ...

    def append_and_forward(self, request: Request, new: NewTokens) -> Result | None:
        """`request.seqused_k` does not count the new tokens yet. None leaves the call, unwritten, to the core."""
        ...


_LABELS = {"k_new": "k", "v_new": "v"}


def cache_lengths(cache_seqlens: Any, q: Tensor, cu_seqlens_q: Tensor | None = None) -> Tensor | None:
    """`cache_seqlens` as one length for each sequence."""
    if cache_seqlens is None or (isinstance(cache_seqlens, Tensor) and cache_seqlens.dim()):
        return cache_seqlens
    check_tensor("q", q)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens.expand(batch)
    if isinstance(cache_seqlens, (list, tuple)):
        return torch.tensor(cache_seqlens, device=q.device)
    length = integer("cache_seqlens", cache_seqlens)
    if not 0 <= length <= MAX_SEQLEN:
        raise ValueError(f"cache_seqlens is {length}; it must be from 0 to {MAX_SEQLEN}")
    return torch.full((batch,), length, dtype=torch.int32, device=q.device)


def attend_with_cache(request: Request, new: NewTokens, out: Tensor | None = None) -> Result:
    """Append the new tokens, if there are any, at `request.seqused_k`; then attend to the longer cache."""
    if new.k_new is None and new.v_new is None:
        if new.cu_seqlens_k_new is new.rotary_cos is new.rotary_sin is new.rotary_seqlens is None:
            return attend(request, out)
        field = next(field for field, value in new._asdict().items() if value is not None)
        raise ValueError(f"{field} needs new k and v, and both are None")
    for field, value in zip(new._fields[:-1], new, strict=False):
        if not isinstance(value, Tensor) and (value is not None or field in _LABELS):
            check_tensor(_LABELS.get(field, field), value)
    if request.seqused_k is None:
        raise ValueError("cache_seqlens is None, which means a full cache; appending k and v needs it")
    _, recorded = admit(request)
    if torch._C._is_any_autocast_enabled():
        new = new._replace(k_new=new.k_new.to(request.q.dtype), v_new=new.v_new.to(request.q.dtype))
    if runs_eagerly(*request[: len(TENSOR_FIELDS)], *new[:-1]):
        if not recorded and (result := _append_and_forward(request, new)) is not None:
            return result
        with torch.no_grad():
            q, seqused_k = _append(request, new)
    else:
        check_tensors(request)
        if (sharding := sharding_of(request, *new)) is not None:
            local = sharding.localize(request, appending=True), sharding.localize(new)
            return sharding.result(attend_with_cache(*local))
        with torch.no_grad():
            q, seqused_k = _append_operator(*request, *new)
    if new.rotary_cos is None:
        q = request.q
    elif request.q.requires_grad:
        q = q + (request.q - request.q.detach())  # stay in the graph, so that a backward pass raises
    return attend(request._replace(q=q, seqused_k=seqused_k), out)


def _append_and_forward(request: Request, new: NewTokens) -> Result | None:
    kernel: Any = plan(request).kernel
    if interceptors or not hasattr(kernel, "append_and_forward"):  # an interceptor must see the attention alone
        return None
    if not _fuses(kernel, *[x if x is None else (x.shape, x.dtype, x.device) for x in new[:-1]]):  # type: ignore[attr-defined]
        return None
    _check_writable(request)
    if not request.q.is_cuda:
        _check_values(request, new, _lengths_after(request, new))
    return kernel.append_and_forward(request, new)


@lru_cache(maxsize=4096)
def _fuses(kernel: AppendingKernel, *key: Any) -> bool:
    specs: Any = [spec and Spec(*spec) for spec in key]
    _check_new_tokens(kernel.facts, NewTokens(*specs))
    return kernel.fuses(NewTokens(*specs))


def _check_writable(request: Request) -> None:
    for name, cache in ("k_cache", request.k), ("v_cache", request.v):
        strides = cache.stride()
        if 0 in strides and any(stride == 0 and size > 1 for size, stride in zip(cache.shape, strides, strict=True)):
            raise ValueError(f"{name} is an expanded view; appending needs memory for every slot")
        if cache.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{name} was made in inference mode; appending to it needs that mode too")


def _check_new_tokens(request: Facts, new: NewTokens) -> None:
    """The static checks of the new tokens, for a request that has passed its own."""
    for field, value in zip(new._fields[:-1], new, strict=False):
        if value is not None:
            check_device(_LABELS.get(field, field), value, request.q.device)
    tokens: dict[str, int | None] = {"batch": request.batch, "seqlen_new": None}
    if new.cu_seqlens_k_new is not None:
        tokens = {"total_new": None}
        check_dtype("cu_seqlens_k_new", new.cu_seqlens_k_new, INDICES)
        check_shape("cu_seqlens_k_new", new.cu_seqlens_k_new, **{"batch + 1": request.batch + 1})
    check_shape("k", new.k_new, **tokens, heads_k=request.heads_k, head_dim=request.head_dim)
    tokens = dict(zip(tokens, new.k_new.shape, strict=False))
    check_shape("v", new.v_new, **tokens, heads_k=request.heads_k, head_dim=request.head_dim_v)
    check_dtype("k", new.k_new, (request.q.dtype,))
    check_dtype("v", new.v_new, (request.q.dtype,))
    if new.rotary_cos is None and new.rotary_sin is None and new.rotary_seqlens is None:
        return
    if new.rotary_cos is None or new.rotary_sin is None:
        raise ValueError("rotary_cos and rotary_sin are both needed for rotary embedding")
    check_dtype("rotary_cos", new.rotary_cos, FLOATS)
    check_dtype("rotary_sin", new.rotary_sin, FLOATS)
    check_shape("rotary_cos", new.rotary_cos, positions=None, angles=None)
    positions, angles = new.rotary_cos.shape
    check_shape("rotary_sin", new.rotary_sin, positions=positions, angles=angles)
    if 2 * angles > request.head_dim:
        raise ValueError(f"rotary_cos turns {2 * angles} channels; it must not exceed head_dim, {request.head_dim}")
    if new.rotary_seqlens is not None:
        check_dtype("rotary_seqlens", new.rotary_seqlens, INDICES)
        check_shape("rotary_seqlens", new.rotary_seqlens, batch=request.batch)


def _append(request: Request, new: NewTokens) -> tuple[Tensor, Tensor]:
    """Returns the rotated queries (empty without rotary) and the new lengths."""
    assert request.seqused_k is not None
    backend = plan(request).backend
    _check_new_tokens(request, new)
    _check_writable(request)
    k, v, offsets = new.k_new, new.v_new, new.cu_seqlens_k_new
    seqused_k = _lengths_after(request, new)
    if backend.reads_on_host or k.device.type != "cuda" or offsets is not None:
        total = _check_values(request, new, seqused_k)
        k, v = (k, v) if offsets is None else (k[:total], v[:total])

    sequence, step = _places(k, offsets)
    q = request.q.new_empty(0)
    if new.rotary_cos is not None and new.rotary_sin is not None:
        first = request.seqused_k if new.rotary_seqlens is None else new.rotary_seqlens
        position = first[sequence] + step
        k = rotate(k, new.rotary_cos[position], new.rotary_sin[position], new.rotary_interleaved)
        q_sequence, q_step = _places(request.q, request.cu_seqlens_q)
        # Only padding can lie past the table's end.
        position = (first[q_sequence] + q_step * _queries_advance(request)).clamp(max=len(new.rotary_cos) - 1)
        q = rotate(request.q, new.rotary_cos[position], new.rotary_sin[position], new.rotary_interleaved).contiguous()

    row = sequence if request.cache_batch_idx is None else request.cache_batch_idx[sequence]
    slots = key_slots(request, row, request.seqused_k[sequence] + step)
    _store(request.k, request.k_scale, slots, k)
    _store(request.v, request.v_scale, slots, v)
    return q, seqused_k


def _lengths_after(request: Request, new: NewTokens) -> Tensor:
    before, offsets = request.seqused_k, new.cu_seqlens_k_new
    assert before is not None
    return before + (new.k_new.shape[1] if offsets is None else offsets.diff().to(before.dtype))


def _places(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence and its place in it, broadcasting to the leading axes of x."""
    if cu_seqlens is not None:
        return locate_tokens(cu_seqlens, len(x))
    return torch.arange(x.shape[0], device=x.device)[:, None], torch.arange(x.shape[1], device=x.device)


def _queries_advance(request: Request) -> bool:
    """As upstream: without a mask, all queries take the first new position. A window past the capacity is none."""
    sides = request.window_left, request.window_right
    return request.attention_chunk > 0 or any(0 <= side < request.capacity for side in sides)


def _check_values(request: Request, new: NewTokens, seqused_k: Tensor) -> int:
    """Returns the number of new tokens."""
    assert request.seqused_k is not None
    capacity = request.capacity
    before = read_in_range("cache_seqlens", request.seqused_k, [capacity] * request.batch, "the capacity")
    if new.cu_seqlens_k_new is not None:
        read_offsets("cu_seqlens_k_new", new.cu_seqlens_k_new, len(new.k_new))
    added = [end - start for start, end in zip(before, seqused_k.tolist(), strict=True)]
    for index, (length, count) in enumerate(zip(before, added, strict=True)):
        if length + count > capacity:
            raise ValueError(
                f"cache_seqlens[{index}] = {length}, and k adds {count}; the sum must not exceed "
                f"the capacity of {'k_cache' if request.block_table is None else 'block_table'}, {capacity}"
            )
    if request.cache_leftpad is not None:
        read_in_range("cache_leftpad", request.cache_leftpad, before, "the slots in use")
    found = sequences(request._replace(seqused_k=seqused_k))
    if new.rotary_cos is not None:
        rows, advance = len(new.rotary_cos), _queries_advance(request)
        if new.rotary_seqlens is not None:
            before = read_in_range("rotary_seqlens", new.rotary_seqlens, [rows] * request.batch, "the table's length")
        for index, (first, count, sequence) in enumerate(zip(before, added, found, strict=True)):
            needed = first + max(count, sequence.seqlen_q if advance else min(sequence.seqlen_q, 1))
            if needed > rows:
                raise ValueError(f"rotary_cos has {rows} positions; sequence {index} needs {needed}")
    return sum(added)


def _store(cache: Tensor, scale: Tensor | None, slots: tuple[Any, Tensor], values: Tensor) -> None:
    if cache.dtype not in QUANTIZED:
        cache[slots] = values
        return
    assert scale is not None
    scale = scale[(None,) * (4 - scale.dim())]
    shared = [size == 1 or stride == 0 for size, stride in zip(scale.shape, scale.stride(), strict=True)]
    if not all(shared[:2]) and all(size == 1 or not one for size, one in zip(cache.shape[:2], shared, strict=False)):
        # Every slot has a scale of its own, so the new tokens set theirs.
        own = scale[:, :, : 1 if shared[2] else None, : 1 if shared[3] else None]
        own[slots] = fit_scale(values, [axis for axis in (-2, -1) if shared[axis]], cache.dtype).to(scale.dtype)
    stored = encode(values, scale.expand(unpacked_shape(cache))[slots], cache.dtype)
    as_integer = torch.int8 if cache.dtype.is_floating_point else cache.dtype  # few devices can index fp8
    cache.view(as_integer)[slots] = stored.view(as_integer)


def _split(fields: tuple[Any, ...]) -> tuple[Request, NewTokens]:
    count = len(Request._fields)
    return Request(*fields[:count]), NewTokens(*fields[count:])


def _fake_append(*fields: Any) -> tuple[Tensor, Tensor]:
    request, new = _split(fields)
    assert request.seqused_k is not None
    q = request.q.new_empty(0 if new.rotary_cos is None else request.q.shape)
    return q, request.seqused_k.new_empty(request.seqused_k.shape)


_append_operator = define(
    "append",
    f"({schema_of(Request, mutated=('k', 'v', 'k_scale', 'v_scale'))}, {schema_of(NewTokens)}) -> (Tensor, Tensor)",
    lambda *fields: _append(*_split(fields)),
    _fake_append,
)
