"""A small call to every public attention function, at any length."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import flash_attn_compat as fa
from flash_attn_compat import fa3, vllm
from flash_attn_compat import flash_attn_interface as fa2

HEADS, HEADS_K, DIM = 6, 2, 16


class Call(NamedTuple):
    fn: Callable
    make: Callable  # from a length to the arguments
    differentiable: bool = True

    def inputs(self, length, grad=False):
        torch.manual_seed(length)
        grad = grad and self.differentiable
        return [x.requires_grad_(grad) if is_float(x) else x for x in self.make(length)]


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def loss(result):
    """A scalar that depends on every output, the LSE included."""
    return sum(x.float().nan_to_num(posinf=0, neginf=0).sin().sum() for x in tree_leaves(result) if is_float(x))


def observe(fn, inputs):
    """Everything that a call does: its result, its gradients, and its inputs afterwards."""
    torch.manual_seed(0)
    result = fn(*inputs)
    leaves = [x for x in inputs if is_float(x) and x.requires_grad]
    grads = torch.autograd.grad(loss(result), leaves) if leaves else ()
    return result, grads, [x.float() if is_float(x) else x for x in inputs]


def dense(n):
    return torch.randn(3, n, HEADS, DIM), torch.randn(3, n + 1, HEADS_K, DIM), torch.randn(3, n + 1, HEADS_K, DIM)


def offsets(n):
    return torch.tensor([0, 4, n - 3, n], dtype=torch.int32), max(4, n - 7)


def packed(n):
    return torch.randn(n, HEADS, DIM), torch.randn(n, HEADS_K, DIM), torch.randn(n, HEADS_K, DIM), *offsets(n)


def cached(n):
    """K and V are halves of one buffer, as serving stacks keep them."""
    q = torch.randn(3, 4, HEADS, DIM)
    cache, new = torch.randn(2, 3, n, HEADS_K, DIM), torch.randn(2, 3, 4, HEADS_K, DIM)
    return q, cache, new, torch.randn(2, n, DIM // 2), torch.tensor([0, 5, n - 4], dtype=torch.int32)


def paged(n):
    q, _, _, cu, longest = packed(n)
    pages, table = torch.randn(2, 3 * n, 4, HEADS_K, DIM), torch.randperm(3 * n).view(3, n).int()
    return q, pages, table, torch.tensor([5, n, 0], dtype=torch.int32), cu, longest


def quantized(n):
    q, cache, new, _, lengths = cached(n)
    return q, *fa.quantize_kv(cache[0]), *fa.quantize_kv(cache[1], "int4"), new, lengths


def sparse(n):
    return *dense(n), torch.randint(-1, 4, (3, n, HEADS_K, 5)), torch.randn(HEADS)


def masked(n):
    ranges = torch.stack([torch.randint(3, (3, n)), torch.randint(n, (3, n))], -1)
    bias = torch.randn(HEADS, n, n + 1).bfloat16()  # autocast leaves a bias as it is
    return *dense(n), bias, torch.rand(3, 1, 1, n + 1) < 0.8, ranges, torch.rand(1, n, n) < 0.8


def with_masks(q, k, v, bias, mask, ranges, tree):
    return fa.flash_attn_func(q, k, v, attn_bias=bias, attn_mask=mask, key_ranges=ranges, tree_mask=tree)


def two_passes(q, k, v):
    options = (0.0, 0.3, True, 5, -1, 0.0, None)
    out, lse, _, _ = fa2._wrapped_flash_attn_forward(q, k, v, *options, False)
    grads = [torch.empty_like(x) for x in (q, k, v)]
    return out, grads, fa2._wrapped_flash_attn_backward(out.cos(), q, k, v, out, lse, *grads, *options, False)


def two_varlen_passes(q, k, v, cu, longest):
    options = (cu, cu, longest, longest, 0.2, 0.3, True, -1, -1, 0.0, None)
    out, lse, _, state = fa2._wrapped_flash_attn_varlen_forward(q, k, v, *options)
    grads = [torch.empty_like(x) for x in (q, k, v)]
    fa2._wrapped_flash_attn_varlen_backward(out.cos(), q, k, v, out, lse, *grads, *options, False, state)
    return out, grads


CALLS = {
    "dense": Call(lambda *qkv: fa.flash_attn_func(*qkv, 0.2, causal=True, return_attn_probs=True), dense),
    "sparse": Call(
        lambda q, k, v, blocks, sinks: fa.flash_attn_func(q, k, v, block_indices=blocks, block_size=4, s_aux=sinks),
        sparse,
    ),
    "masks": Call(with_masks, masked),
    "qkvpacked": Call(
        lambda qkv: fa.flash_attn_qkvpacked_func(qkv, window_size=(3, 2), softcap=2.0),
        lambda n: [torch.randn(2, n, 3, HEADS, DIM)],
    ),
    "kvpacked": Call(
        lambda q, kv: fa.flash_attn_kvpacked_func(q, kv, softmax_scale=0.1, alibi_slopes=torch.ones(HEADS)),
        lambda n: [torch.randn(3, n, HEADS, DIM), torch.randn(3, n, 2, HEADS_K, DIM)],
    ),
    "varlen": Call(lambda q, k, v, cu, n: fa.flash_attn_varlen_func(q, k, v, cu, cu, n, n, causal=True), packed),
    "varlen-qkvpacked": Call(
        lambda qkv, cu: fa.flash_attn_varlen_qkvpacked_func(qkv, cu, cu.diff().max()),
        lambda n: [torch.randn(n, 3, HEADS, DIM), offsets(n)[0]],
    ),
    "varlen-kvpacked": Call(
        lambda q, kv, cu, n: fa.flash_attn_varlen_kvpacked_func(q, kv, cu, cu, n, n, 0.1),
        lambda n: [torch.randn(n, HEADS, DIM), torch.randn(n, 2, HEADS_K, DIM), *offsets(n)],
    ),
    "kvcache": Call(
        lambda q, cache, new, angles, lengths: fa.flash_attn_with_kvcache(
            q, cache[0], cache[1], new[0], new[1], angles[0], angles[1], lengths, causal=True
        ),
        cached,
        False,
    ),
    "kvcache-quantized": Call(
        lambda q, k, k_scale, v, v_scale, new, lengths: fa.flash_attn_with_kvcache(
            q, k, v, new[0], new[1], cache_seqlens=lengths, k_scale=k_scale, v_scale=v_scale
        ),
        quantized,
        False,
    ),
    "passes": Call(two_passes, dense, False),
    "varlen-passes": Call(two_varlen_passes, packed, False),
    "fa3": Call(lambda *qkv: fa3.flash_attn_func(*qkv, attention_chunk=4, return_attn_probs=True), dense),
    "fa3-fp8": Call(
        lambda q, k, v, descale: fa3.flash_attn_func(q, k, v, None, True, None, descale, descale, descale),
        lambda n: [*(x.to(torch.float8_e4m3fn) for x in dense(n)), torch.rand(3, HEADS_K)],
        False,
    ),
    "fa3-qkvpacked": Call(
        lambda qkv: fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=HEADS),
        lambda n: [torch.randn(3, n, HEADS + 2 * HEADS_K, DIM)],
    ),
    "fa3-varlen": Call(
        lambda q, k, v, cu, n: fa3.flash_attn_varlen_func(q, k, v, cu, cu, n, n, cu.diff() - 1, cu.diff() - 2), packed
    ),
    "fa3-kvcache": Call(
        lambda q, pages, table, lengths, cu, n: fa3.flash_attn_with_kvcache(
            q, pages[0], pages[1], q[:, :HEADS_K], q[:, -HEADS_K:], cache_seqlens=lengths, page_table=table,
            cu_seqlens_q=cu, cu_seqlens_k_new=cu, max_seqlen_q=n, causal=True,
        ),
        paged,
        False,
    ),
    "fa3-combine": Call(
        fa3.flash_attn_combine, lambda n: [torch.randn(2, 3, n, HEADS, DIM), torch.randn(2, 3, n, HEADS)]
    ),
    "vllm": Call(lambda q, k, v, cu, n: vllm.flash_attn_varlen_func(q, k, v, n, cu, n, cu, window_size=[3, 0]), packed),
    "vllm-paged": Call(
        lambda q, pages, table, lengths, cu, n, out: vllm.flash_attn_varlen_func(
            q, pages[0], pages[1], n, cu, len(q), seqused_k=lengths, block_table=table, out=out, return_softmax_lse=True
        ),
        lambda n: [*paged(n), torch.zeros(n, HEADS, DIM)],
        False,
    ),
    "vllm-kvcache": Call(
        lambda q, cache, new, n: vllm.flash_attn_with_kvcache(
            q, cache[0], cache[1], new[0], new[1], cache_seqlens=n, return_softmax_lse=True
        ),
        lambda n: [*cached(n)[:3], n - 6],
        False,
    ),
}  # fmt: skip
DIFFERENTIABLE = [name for name, call in CALLS.items() if call.differentiable]
