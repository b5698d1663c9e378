"""A CPU stand-in for flash_attn_2_cuda: its five functions, with the limits and the quirks of csrc/flash_attn."""

import math
import sys
from importlib.metadata import version
from itertools import pairwise

import torch
from packaging.version import Version

from .arithmetic import (
    Softmax,
    check_indices,
    check_operands,
    check_rotary,
    kernel,
    loaded,
    offsets_of,
    require,
    rotate,
    slots,
    unwritten,
)

OLD = version("flash-attn").startswith("2.6")


class Options:
    def __init__(self, q, batch, max_q, max_k, slopes, p, scale, causal, left, right, softcap, rng=None):
        require(q.shape[-1] <= 256, "FlashAttention forward only supports head dimension at most 256")
        require(q.shape[-1] % 8 == 0, "head_size should be a multiple of 8")
        require(not (softcap and p), "Softcapping does not support dropout for now")
        if slopes is not None:
            require(slopes.dtype == torch.float32 and slopes.stride(-1) == 1, "ALiBi slopes must be contiguous fp32")
            require(slopes.shape in ((q.shape[-2],), (batch, q.shape[-2])), "ALiBi slopes have the wrong shape")
        if causal and (max_q > 1 or slopes is not None):
            right = 0
        self.may_fold_heads = max_q == 1 and left < 0 and right < 0 and not p and slopes is None
        left, right = (-1 if side >= max_k else side for side in (left, right))
        self.causal, self.masked = left < 0 and right == 0, left >= 0 or right >= 0
        self.left, self.right = (max_k if side < 0 else side for side in (left, right))
        self.slopes = None if slopes is None else slopes.expand(batch, -1)
        self.p, self.scale, self.softcap = p, scale, softcap
        self.rng = torch.randint(2**31, (2,)) if rng is None and p else rng

    def softmax(self, b, q, k):
        offsets = offsets_of(len(q), len(k))
        visible = ((offsets >= -self.left) & (offsets <= self.right)) | (not self.masked)
        softmax = Softmax(self.scale, self.softcap, visible)
        if self.slopes is not None:
            softmax.bias = self.slopes[b, :, None, None].double() * (
                torch.arange(len(k)) if self.causal else -offsets.abs()
            )
        if self.p:
            generator = torch.Generator().manual_seed(int(self.rng.sum()) + b)
            softmax.keep = (torch.rand(q.shape[1], *offsets.shape, generator=generator) >= self.p) / (1 - self.p)
        return softmax

    def forward(self, b, q, k, v, at):
        require(k.shape == v.shape and k.shape[-1] == q.shape[-1], "k and v must have the head size of q")
        softmax = self.softmax(b, q, k[at])
        out, lse = softmax.forward(q, loaded(k, at, softmax), loaded(v, at, softmax))
        return out, lse.masked_fill(lse == -math.inf, math.inf)

    def results(self, q, k, v, out, lse):
        rng = torch.zeros(2, dtype=torch.int64) if self.rng is None else self.rng
        return (out, q, k, v, out, lse, None, rng) if OLD else (out, lse, q.new_empty(0), rng)


@kernel
def fwd(q, k, v, out, slopes, p, scale, causal, left, right, softcap, return_softmax, generator):
    check_operands(q, k, v)
    require(len(q) == len(k) > 0, "k must have the batch size of q")
    options = Options(q, len(q), q.shape[1], k.shape[1], slopes, p, scale, causal, left, right, softcap)
    out, lse = torch.empty_like(q), torch.empty(len(q), q.shape[2], q.shape[1])
    for b in range(len(q)):
        out[b], lse[b] = options.forward(b, q[b], k, v, (b,))
    return options.results(q, k, v, out, lse)


@kernel
def varlen_fwd(
    q, k, v, out, cu_q, cu_k, seqused_k, leftpad, table, slopes, max_q, max_k, p, scale, zero_tensors,
    causal, left, right, softcap, return_softmax, generator,
):  # fmt: skip
    batch = len(cu_q) - 1
    check_operands(q, k, v)
    check_indices(batch + 1, cu_q, cu_k)
    check_indices(batch, seqused_k, table)
    require(k.dim() == (3 if table is None else 4), "k has the wrong shape")
    require(table is None or k.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
    options = Options(q, batch, max_q, max_k, slopes, p, scale, causal, left, right, softcap)
    if options.may_fold_heads and q.shape[-2] > k.shape[-2]:
        require(len(q) == batch, "shape is invalid for input")
        cu_q = torch.arange(batch + 1)
    out, lse = unwritten(torch.empty_like(q)), unwritten(torch.empty(q.shape[1], len(q)))
    if zero_tensors:
        out.zero_(), lse.fill_(-math.inf)
    for b, ((start, end), (first, last)) in enumerate(zip(pairwise(cu_q), pairwise(cu_k), strict=True)):
        end, length = min(end, start + max_q), last - first if seqused_k is None else seqused_k[b]
        keys = (slice(first, first + length),) if table is None else slots(b, 0, length, table, k.shape[1])
        out[start:end], lse[:, start:end] = options.forward(b, q[start:end], k, v, keys)
    if table is not None:  # the split kernel's early exit writes its LSE at the offsets of a padded batch
        require(torch.version.hip or batch * max_q <= len(q), "that may lie outside the tensor")
        unwritten(lse)
    return options.results(q, k, v, out, lse)


@kernel
def bwd(dout, q, k, v, out, lse, dq, dk, dv, slopes, p, scale, causal, left, right, softcap, deterministic, _, rng):
    check_operands(dout, q, k, v, out, dq, dk, dv)
    require(lse.is_contiguous() and lse.dtype == torch.float32, "the kernel takes the LSE as a bare pointer")
    options = Options(q, len(q), 2, k.shape[1], slopes, p, scale, causal, left, right, softcap, rng)
    for b in range(len(q)):
        dq[b], dk[b], dv[b] = options.softmax(b, q[b], k[b]).backward(q[b], k[b], v[b], out[b], dout[b], lse[b])
    return dq, dk, dv, torch.empty(0)


@kernel
def varlen_bwd(
    dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, slopes, max_q, max_k, p, scale, zero_tensors,
    causal, left, right, softcap, deterministic, generator, rng,
):  # fmt: skip
    check_operands(dout, q, k, v, out, dq, dk, dv)
    check_indices(len(cu_q), cu_q, cu_k)
    require(lse.is_contiguous() and lse.dtype == torch.float32, "the kernel takes the LSE as a bare pointer")
    options = Options(q, len(cu_q) - 1, 2, max_k, slopes, p, scale, causal, left, right, softcap, rng)
    if q.shape[1] > k.shape[1] and not zero_tensors:  # dk and dv are then sums over scratch memory
        unwritten(dk), unwritten(dv)
    for b, (i, j) in enumerate(zip(pairwise(cu_q), pairwise(cu_k), strict=True)):
        i, j = slice(*i), slice(*j)
        dq[i], dk[j], dv[j] = options.softmax(b, q[i], k[j]).backward(q[i], k[j], v[j], out[i], dout[i], lse[:, i])
    return dq, dk, dv, torch.empty(0)


@kernel
def fwd_kvcache(
    q, k_cache, v_cache, k, v, seqlens, cos, sin, rows, leftpad, table, slopes, out, scale,
    causal, left, right, softcap, interleaved, num_splits,
):  # fmt: skip
    batch, seqlen_q, page_size = len(q), q.shape[1], k_cache.shape[1]
    capacity = page_size * (1 if table is None else table.shape[1])
    check_operands(q, k_cache, v_cache, *([] if k is None else [k, v]))
    check_indices(batch, seqlens, rows, leftpad, table)
    require(num_splits <= 128, "num_splits > 128 not supported")
    require(leftpad is None or seqlens is not None, "the unmasked kernel would read past a left-padded row")
    require(k is None or seqlen_q <= capacity, "If key is supplied, it must have seqlen <= the seqlen of the KV cache")
    if table is not None:
        require(page_size % 256 == 0, "Paged KV cache block size must be divisible by 256")
        require(rows is None and leftpad is None, "Paged KVcache does not support cache_batch_idx or leftpad_k")
    if cos is not None:
        check_rotary(q, cos, sin)
        require(len(cos) >= capacity, "cos/sin seqlen must be at least the seqlen of KV cache")
    if torch.version.hip and seqlens is None:
        seqlens = torch.zeros(batch)
    if table is not None and seqlens is not None and Version(sys.modules["flash_attn"].__version__).release > (2, 8, 3):
        raise RuntimeError("this release reads cache_seqlens on the host, which breaks the capture of a graph")
    options = Options(q, batch, seqlen_q, capacity, slopes, 0, scale, causal, left, right, softcap)
    out, lse = torch.empty_like(q), torch.empty(batch, q.shape[2], seqlen_q)
    for b in range(batch):
        row, first = b if rows is None else int(rows[b]), 0 if leftpad is None else int(leftpad[b])
        end, queries = capacity if seqlens is None else int(seqlens[b]), q[b]
        if k is not None:
            keys, old, end = k[b], end, end + k.shape[1]
            if cos is not None:
                keys = rotate(keys, cos, sin, torch.arange(old, end), interleaved)
                queries = rotate(queries, cos, sin, old + torch.arange(seqlen_q) * options.masked, interleaved)
                if torch.version.hip:
                    q[b] = queries
            seen = max(old, end - seqlen_q - options.left) if options.masked else old  # the others are not stored
            at = slots(row, seen, end, table, page_size)
            k_cache[at], v_cache[at] = keys[seen - old :], v[b, seen - old :]
        at = slots(row, first, end, table, page_size)
        out[b], lse[b] = options.forward(b, queries, k_cache, v_cache, at)
    return out, lse
