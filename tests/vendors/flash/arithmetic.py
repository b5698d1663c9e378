"""The arithmetic of the stand-ins for flash-attn's CUDA kernels, one sequence at a time.

The stand-ins follow the vendor's C++ and share no code with the package. Memory that a kernel leaves unwritten is NaN.
"""

import functools
import math
from dataclasses import dataclass

import torch


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def kernel(function):
    """A kernel may read what it likes: the ban on host reads is for the adapter. `calls` records the arguments."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            calls.append((function.__name__, args, kwargs))
            return function(*args, **kwargs)

    return run


calls = []


def check_operands(*tensors):
    for x in tensors:
        require(x.dtype in (torch.float16, torch.bfloat16), "FlashAttention only supports fp16 and bf16")
        require(x.dtype == tensors[0].dtype, "operands must have the same dtype")
        require(x.stride(-1) == 1, "Input tensor must have contiguous last dimension")
        steps = [stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
        require(x.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in steps), "CUDA error: misaligned address")


def check_indices(length, *tensors):
    for x in tensors:
        if x is not None:
            require(x.dtype == torch.int32 and x.stride(-1) == 1, "indices must be contiguous int32")
            require(len(x) == length, f"indices must have {length} rows")


def unwritten(x):
    return x.fill_(math.nan)


def offsets_of(seqlen_q, seqlen_k):
    """Each key's distance past each query's diagonal."""
    return torch.arange(seqlen_k) - torch.arange(seqlen_k - seqlen_q, seqlen_k)[:, None]


def slots(row, first, end, table, page_size):
    """Index of a cache's slots."""
    positions = torch.arange(first, end)
    if table is None:
        return row, positions
    return table[row, positions // page_size].long(), positions % page_size


def loaded(cache, at, softmax):
    """A kernel follows the table for every tile of 128 keys that some query sees, and must find a page there."""
    seen = softmax.visible.any(0)
    if torch.is_tensor(at[0]) and seen.any():
        first = int(seen.nonzero()[0]) // 128 * 128
        require((at[0][first:] >= 0).all(), "CUDA error: illegal memory access")
    return cache[at].masked_fill(~seen[:, None, None], 0)


def rotate(x, cos, sin, positions, interleaved):
    n, turned = cos.shape[1], x.clone()
    a, b = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(0, n), slice(n, 2 * n))
    cos, sin = cos[positions, None].float(), sin[positions, None].float()
    turned[..., a], turned[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
    return turned


def check_rotary(q, cos, sin):
    require(cos.dtype == sin.dtype == q.dtype, "rotary_cos must have the same dtype as query")
    require(cos.shape[1] % 8 == 0, "Only rotary dimensions divisible by 16 are currently supported")
    require(cos.is_contiguous() and sin.is_contiguous(), "rotary_cos must be contiguous")


@dataclass
class Softmax:
    scale: float
    softcap: float
    visible: torch.Tensor  # (Sq, Sk)
    bias: object = 0.0  # (H, Sq, Sk)
    keep: object = 1.0  # dropout's factors

    def scores(self, q, k, v, qv=None):
        products = _heads(q) @ _heads(k, q).mT + (0 if qv is None else _heads(qv) @ _heads(v, q).mT)
        if self.softcap:
            products = torch.tanh(products * self.scale / self.softcap)
        factor = self.softcap or self.scale
        slope = self.scale * (1 - products**2 if self.softcap else 1)
        # The mask comes before the scale, so a scale that is not positive ruins it.
        return (products + self.bias / factor).masked_fill(~self.visible, -math.inf) * factor, slope

    def forward(self, q, k, v, qv=None, sinks=None):
        scores, _ = self.scores(q, k, v, qv)
        lse = scores.logsumexp(-1)
        if sinks is not None:
            lse = lse.logaddexp(sinks.double()[:, None])
        weights = (scores - lse.masked_fill(lse == -math.inf, 0)[..., None]).exp()
        return ((weights * self.keep) @ _heads(v, q)).transpose(0, 1).to(q.dtype), lse.float()

    def backward(self, q, k, v, out, dout, lse):
        scores, slope = self.scores(q, k, v)
        weights = (scores - lse[..., None]).exp()
        delta = (_heads(out) * _heads(dout)).sum(-1, keepdim=True)
        dscores = weights * (_heads(dout) @ _heads(v, q).mT * self.keep - delta) * slope
        dk, dv = dscores.mT @ _heads(q), (weights * self.keep).mT @ _heads(dout)
        dk, dv = (x.unflatten(0, (k.shape[1], -1)).sum(1) for x in (dk, dv))
        return [x.transpose(0, 1).to(q.dtype) for x in (dscores @ _heads(k, q), dk, dv)]


def _heads(x, like=None):
    x = x.double().transpose(0, 1)
    return x if like is None else x.repeat_interleave(like.shape[1] // len(x), 0)
