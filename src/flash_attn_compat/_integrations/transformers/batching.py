"""Continuous batching, as in `generate_batch` and `transformers serve`, with the paged cache read where it lies."""

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...flash_attn_interface import flash_attn_varlen_func, flash_attn_with_kvcache
from ..after_import import after_import
from .attention import Stored
from .deferred import Deferred
from .names import is_served
from .versions import private, release

_TABLE = "_flash_attn_compat_block_table"


def serve_paged_cache() -> None:
    if release() >= (4, 57):
        after_import("transformers.generation.continuous_batching.cache", _patch)


def _patch(module: Any) -> None:
    if release() >= (5, 0):
        module.PagedAttentionCache.update = _in_place(module.PagedAttentionCache.update)
        return
    measure = private(module, "get_device_and_memory_breakdown")
    module.get_device_and_memory_breakdown = partial(_with_host_memory, measure)
    vars(import_module("transformers.integrations.flash_paged"))["FLASH_ATTN_VARLEN_FUNC"] = flash_attn_varlen_func
    # Once a window is full, it reads its ring from one slot too early, and writes a long prompt to the wrong slots.
    ring = module.SlidingAttentionCacheAllocator
    reads, writes = ring.get_read_indices, ring.get_write_indices
    ring.get_read_indices = lambda x, request, past, new: reads(x, request, past + (past >= x.sliding_window), new)
    ring.get_write_indices = lambda x, request, past, new: writes(
        x, request, past + max(0, new - x.sliding_window), new
    )


def with_paged_cache(function: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds to an attention function what continuous batching expects of it."""
    if "read_index" not in kwargs:
        return function(module, *args, **kwargs)
    query, key, value = args[:3]
    if (cache := kwargs.pop("cache", None)) is not None:  # in later releases the model has updated it
        update = cache.update if release() >= (5, 0) else partial(_update_in_version_4, cache)
        key, value = update(key, value, module.layer_idx, kwargs)
    if (table := kwargs.get("block_table")) is not None:  # decoding on a GPU, where attention is to do the writing
        if "k_cache" not in kwargs:
            raise NotImplementedError("flash_attn_compat cannot honour block_table; set max_blocks_per_request=0")
        caches, lengths = (kwargs["k_cache"], kwargs["v_cache"]), kwargs["cu_seq_lens_k"][: query.shape[2] + 1].diff()
        last, page_size = (lengths.long() - 1).clamp(min=0), caches[0].shape[1]
        # Rows that only pad the batch write to page 0, which no request owns.
        pages = table.gather(1, last[:, None] // page_size)[:, 0].clamp(min=0) * (lengths > 0)
        for paged, x in zip(caches, (key, value), strict=True):
            paged[pages, last % page_size] = x[0].transpose(0, 1)
        return flash_attn_with_kvcache(
            query.permute(2, 0, 1, 3), *caches, cache_seqlens=lengths, block_table=table,
            softmax_scale=kwargs.get("scaling"), softcap=kwargs.get("softcap") or 0.0, s_aux=kwargs.get("s_aux"),
        ).transpose(0, 1), None  # fmt: skip
    return function(module, query, key, value, **kwargs | {"attention_mask": None})


def _in_place(update: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    @wraps(update)
    def run(self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        allocator: Any = getattr(self, "layer_to_allocator", {}).get(layer_idx)
        kind = type(allocator).__name__
        # A window's pages are a ring, in which a second new token would take the place of a key that the first sees.
        ring = kind == "SlidingAttentionCacheAllocator" and kwargs["max_length_q"] == 1 and "position_ids" in kwargs
        if not (ring or kind == "FullAttentionCacheAllocator") or not key_states.is_cpu or not is_served(self.config):
            return update(self, key_states, value_states, layer_idx, kwargs)
        reads, writes = kwargs["read_index"][allocator.index], kwargs["write_index"][allocator.index]
        if not len(reads):  # only prompts, whose keys are at hand
            return update(self, key_states, value_states, layer_idx, kwargs)
        for name in "cu_seq_lens_k", "max_length_k":
            kwargs[name] = kwargs[name][allocator.layer_type]
        if ring and not hasattr(reads, _TABLE):
            reads[reads == allocator.sentinel_index] = writes
        oldest = (
            (kwargs["position_ids"][0] + 1 - kwargs["cu_seq_lens_k"].diff(), allocator.sliding_window) if ring else None
        )
        caches = allocator._kv_token_views[layer_idx]
        return _paged(caches, (key_states, value_states), reads, writes, allocator.tokens_per_page, kwargs, oldest)

    return run


def _update_in_version_4(cache: Any, key: Tensor, value: Tensor, layer: int, kwargs: dict[str, Any]) -> Any:
    window, offsets, longest = cache.sliding_windows[layer], kwargs["cu_seq_lens_k"], kwargs["max_seqlen_k"]
    if isinstance(offsets, dict):
        offsets, longest = (x["full_attention" if window == 1 else "sliding_attention"] for x in (offsets, longest))
    kwargs |= {"cu_seq_lens_k": offsets, "max_length_k": longest, "max_length_q": kwargs["max_seqlen_q"]}
    if window != 1 or not key.is_cpu:
        return [x.transpose(0, 1)[None] for x in cache.update(key, value, layer, **kwargs)]
    group, place = cache.layer_index_to_group_indices[layer]
    caches, indices = (cache.key_cache[place], cache.value_cache[place]), (kwargs["read_index"], kwargs["write_index"])
    return _paged(caches, (key, value), indices[0][group], indices[1][group], cache.block_size, kwargs)


def _paged(
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor, Tensor],
    reads: Tensor,
    writes: Tensor,
    page_size: int,
    kwargs: dict[str, Any],
    ring: tuple[Tensor, int] | None = None,
) -> tuple[Tensor, ...]:
    """Writes the new tokens, and stands for the gathered keys and values. `reads` is made anew for each step."""
    if not hasattr(reads, _TABLE):
        offsets = kwargs["cu_seq_lens_k"]
        places = torch.arange(0, int(offsets.diff().max()), page_size)  # of each page's first slot, in its sequence
        if ring:  # the one query sees every key, so their order does not matter
            places = (places - ring[0][:, None]) % ring[1]
        setattr(reads, _TABLE, (reads[(offsets[:-1, None] + places).clamp(max=len(reads) - 1)] // page_size).int())
    pages, results = min(map(len, caches)) // page_size, []
    for cache, x in zip(caches, new, strict=True):
        cache.index_copy_(0, writes.long(), x[0].transpose(0, 1))
        stored = Stored(cache[: pages * page_size].unflatten(0, (pages, -1)), {"block_table": getattr(reads, _TABLE)})
        gather = partial(lambda cache: cache[reads].transpose(0, 1)[None], cache)
        results.append(Deferred.of(stored, gather, (1, x.shape[1], len(reads), x.shape[3]), x.dtype, x.device))
    return tuple(results)


def _with_host_memory(measure: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """On a CPU, transformers 4 finds no memory to size its cache by. It fills what it is told of: a quarter."""
    import psutil

    device, total, *used = measure()
    return device, psutil.virtual_memory().total // 4 if total is None else total, *used
