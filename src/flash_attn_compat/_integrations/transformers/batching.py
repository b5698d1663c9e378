"""What continuous batching in transformers 4 lacks for flash attention on a CPU. Version 5 needs none of this."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor

from .attention import attention


def with_paged_cache(function: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """An attention function is expected to update the cache, but only those with "paged" in their names do."""
    if kwargs.get("cache") is None:
        return function(module, *args, **kwargs)
    query, key, value = args[:3]
    stored: list[Tensor] = kwargs["cache"].update(key, value, module.layer_idx, **kwargs)
    key, value = (x.transpose(0, 1).unsqueeze(0) for x in stored)
    kwargs |= {"attention_mask": None, "max_length_q": kwargs["max_seqlen_q"], "max_length_k": kwargs["max_seqlen_k"]}
    if isinstance(kwargs["cu_seq_lens_k"], dict):
        layer_type = "full_attention" if kwargs.get("sliding_window") is None else "sliding_attention"
        kwargs |= {name: kwargs[name][layer_type] for name in ("cu_seq_lens_k", "max_length_k")}
    return attention(module, query, key, value, **kwargs)


def with_host_memory(measure: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """On a CPU it finds no memory to size its cache by. It fills what it is told of, so it is told of a quarter."""
    device, total, *used = measure()
    if total is None:
        total = psutil.virtual_memory().total // 4
    return device, total, *used
