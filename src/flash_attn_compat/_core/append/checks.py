"""What an append checks on every call, before it writes: the memory of the caches, and the values to be stored."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..attention.new_tokens import lengths_after
from ..attention.quantization import QUANTIZED, own_scales, without_storable_nan
from ..attention.request import Request
from ..attention.sequences import padding_of
from ..dispatch.buffers import check_writable, overlaps, shared_memory


def check_caches(request: Request) -> dict[str, Tensor]:
    """Returns the tensors that will be written: the caches, and those scales that new tokens set."""
    written = {"k_cache": request.k, "v_cache": request.v}
    read = {"q": request.q, "qv": request.qv}  # attention reads these after the write
    storage = request.storage
    for name, cache, scale in ("k_scale", request.k, storage.k_scale), ("v_scale", request.v, storage.v_scale):
        if scale is not None and (own := own_scales(cache, scale)) is not None:
            written[name] = own
        elif scale is not None:
            read[name] = scale
            if cache.shape[:2] == (1, 1) and scale.shape[-3:] == (*cache.shape[1:3], 1):
                raise ValueError(
                    f'{name} could be for each "token" or shared, since the cache has only one slot; '
                    f"give the cache a second slot, or pass a shared scale as {name}.view(-1, 1)"
                )
    for name, x in written.items():
        check_writable(name, x)
    for first, second in overlaps(written, read):
        if second != "v_cache":
            raise shared_memory(second, first)
        if not (_is_latent(request) or _is_one_pool(request)):
            raise ValueError("v_cache overlaps k_cache, so v would overwrite keys; each needs memory of its own")
    is_quantized = storage.k_scale is not None or storage.v_scale is not None
    for name, tokens, limit, remedy in _limits(request) if is_quantized and request.q.is_cpu else ():
        if not (largest := float(_largest(request, tokens).amax())) <= limit:
            raise ValueError(f"{name} holds {largest}, which {name}_cache cannot hold with this {name}_scale; {remedy}")
    return written


def flagged_queries(request: Request, q: Tensor) -> Tensor:
    """Refusing a value on a device would wait for it. Instead, a call that could not store one returns NaN."""
    for _, tokens, limit, _ in _limits(request):
        largest = _largest(request, tokens)
        q = q.where((largest if q.dim() == largest.dim() else largest.amax()) <= limit, torch.nan)
    return q


def _limits(request: Request) -> Iterator[tuple[str, Tensor, float, str]]:
    """The new tokens that may be too large to store, with the largest magnitude that can be."""
    new, storage = request.new, request.storage
    sides = ("k", new.k_new, request.k, storage.k_scale), ("v", new.v_new, request.v, storage.v_scale)
    for name, tokens, cache, scale in sides:
        if scale is None or not tokens.numel():
            continue
        if own_scales(cache, scale) is None:
            if tokens.is_cpu or not cache.dtype.is_floating_point:  # on a device, fp8 stores NaN by itself
                remedy = 'only scales for each "token" can mark it'
                yield name, without_storable_nan(tokens, cache.dtype), torch.finfo(torch.float32).max, remedy
        elif scale.dtype == torch.float16 and tokens.dtype != torch.float16:
            yield name, tokens, torch.finfo(torch.float16).max * QUANTIZED[cache.dtype].highest, "use float32 scales"


def _largest(request: Request, tokens: Tensor) -> Tensor:
    """For each row of tokens with a batch axis, or for all that are packed."""
    if (offsets := request.new.cu_seqlens_k_new) is not None:
        tokens = tokens.masked_fill(padding_of(tokens, offsets)[:, None, None], 0)
    return tokens.detach().abs().amax((-3, -2, -1), keepdim=True).float()


def _is_latent(request: Request) -> bool:
    """Latent attention keeps v in the first channels of k's cache, so the new tokens must agree there."""
    k, v, new = request.k, request.v, request.new
    if (k.data_ptr(), k.stride(), k.dtype) != (v.data_ptr(), v.stride(), v.dtype) or new.rotary_cos is not None:
        return False
    if not k.is_cpu:
        return True
    shared, offsets = min(request.head_dim, request.head_dim_v), new.cu_seqlens_k_new
    used = slice(None) if offsets is None else slice(int(offsets[0]), int(offsets[-1]))
    return torch.allclose(new.k_new[used, ..., :shared], new.v_new[used, ..., :shared], 0, 0, equal_nan=True)


def _is_one_pool(request: Request) -> bool:
    """A server may keep each page of values a fixed number of pages after its keys, and never give that one out."""
    k, v, table, rows = request.k, request.v, request.layout.block_table, request.layout.cache_batch_idx
    if table is None or (k.stride(), k.dtype) != (v.stride(), v.dtype):
        return False
    shift, rest = divmod(v.data_ptr() - k.data_ptr(), max(k.stride(0) * k.itemsize, 1))
    if rest or not shift or not k.is_cpu:
        return bool(shift and not rest)
    table = table[: request.batch] if rows is None else table[rows.clamp(0, len(table) - 1)]
    first_slots = torch.arange(table.shape[1], device=k.device) * request.page_size
    pages = table[(first_slots < lengths_after(request)[:, None]) & (table >= 0)]
    return not torch.isin(pages + shift, pages).any()
