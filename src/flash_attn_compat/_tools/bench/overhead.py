"""The fixed cost of a call: the time of one that is too small for its arithmetic to matter."""

from functools import partial

import torch

from ...flash_attn_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .timing import Call, interleave


def overhead_microseconds(seconds: float) -> dict[str, float]:
    """For each kind of call, timed for about `seconds` in all."""
    q, k, v, k_new, v_new = (torch.zeros(1, tokens, 1, 8) for tokens in (1, 2, 2, 1, 1))
    cu_seqlens_q, cu_seqlens_k, lengths = (torch.tensor(x, dtype=torch.int32) for x in ([0, 1], [0, 2], [1]))
    calls: dict[str, Call] = {
        "dense": partial(flash_attn_func, q, k, v),
        "varlen": partial(flash_attn_varlen_func, q[0], k[0], v[0], cu_seqlens_q, cu_seqlens_k, 1, 2),
        "decode": partial(flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths),
        "append": partial(flash_attn_with_kvcache, q, k, v, k_new, v_new, cache_seqlens=lengths),
    }
    for call in calls.values():
        call()
    return {kind: timing.seconds * 1e6 for kind, timing in interleave(calls, seconds / len(calls), "cpu").items()}
