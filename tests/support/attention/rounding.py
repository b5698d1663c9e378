"""An output's error, in units of the least that its dtype allows."""

import torch
from torch.nn.functional import scaled_dot_product_attention

import flash_attn_compat as fa

NARROW = [torch.bfloat16, torch.float16]


def exact_attention(q, k, v, causal=False):
    heads_first = (x.double().transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)


def times_the_rounding(q, k, v, causal=False, by_channel=False):
    """The norm of the cpu backend's error, over that of rounding the float64 answer. By channel, the worst ratio."""
    out, want = fa.flash_attn_func(q, k, v, causal=causal, backend="cpu"), exact_attention(q, k, v, causal)
    error, least = ((x - want).norm(dim=1 if by_channel else None) for x in (out, want.to(q.dtype)))
    return float((error / least).nan_to_num(0).max())
