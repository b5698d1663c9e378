"""Each rank runs ring-flash-attn's variants on its own tokens, and compares with PyTorch's attention on all of them."""

import os
import sys
from functools import partial

import ring_flash_attn as ring
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
LENGTHS = [24 * RANKS, 6 * RANKS, 50 * RANKS]
TOTAL = sum(LENGTHS)
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0).int()


def consecutive(tokens):
    return tokens.chunk(RANKS)[RANK]


def zigzag(tokens):
    pieces = tokens.chunk(2 * RANKS)
    return torch.cat([pieces[RANK], pieces[-1 - RANK]])


def striped(tokens):
    return tokens[RANK::RANKS]


def dense(fn, **options):
    return lambda *qkv: fn(*(x[None] for x in qkv), **options)[0]


def varlen(fn):
    return partial(fn, cu_seqlens=OFFSETS // RANKS, max_seqlen=max(LENGTHS) // RANKS, causal=True)


def llama3(q, k, v):
    *lengths, keys = ring.llama3_flash_attn_prepare_cu_seqlens(OFFSETS, True, RANK, RANKS)
    return ring.llama3_flash_attn_varlen_func(q, k, v, *lengths, heads_k_stride=1, local_k_slice=keys, causal=True)


def check(name, *arguments):
    check_in(torch.bfloat16, 2**-6, name, *arguments)
    check_in(torch.float32, 1e-5, name, *arguments)
    if RANK == 0:
        print(name, "matches")


def check_in(dtype, tolerance, name, fn, mine, mask):
    torch.manual_seed(0)
    *qkv, dout = (torch.randn(TOTAL, heads, 32).to(dtype) for heads in (4, 2, 2, 4))
    exact = [x.double().requires_grad_() for x in qkv]
    want = scaled_dot_product_attention(*(x.transpose(0, 1) for x in exact), mask, enable_gqa=True).transpose(0, 1)
    local = [x[mine].requires_grad_() for x in qkv]
    got = fn(*local)
    results = got, *torch.autograd.grad(got, local, dout[mine])
    expected = want, *torch.autograd.grad(want, exact, dout.double())
    for part, ours, theirs in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
        error = (ours - theirs[mine]).abs().max() / theirs.abs().max()
        assert error <= tolerance, f"{name} in {dtype}: {part} is off by {error:.3g}"


tokens = torch.arange(TOTAL)
sequences = tokens.split(LENGTHS)
causal = tokens[:, None] >= tokens
packed = causal & torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in LENGTHS))

check("ring", dense(ring.ring_flash_attn_func), consecutive(tokens), None)
check("causal ring", dense(ring.ring_flash_attn_func, causal=True), consecutive(tokens), causal)
check("zigzag", dense(ring.zigzag_ring_flash_attn_func, causal=True), zigzag(tokens), causal)
check("stripe", dense(ring.stripe_flash_attn_func, causal=True), striped(tokens), causal)
check("varlen ring", varlen(ring.ring_flash_attn_varlen_func), torch.cat([*map(consecutive, sequences)]), packed)
check("varlen zigzag", varlen(ring.zigzag_ring_flash_attn_varlen_func), torch.cat([*map(zigzag, sequences)]), packed)
check("llama3", llama3, consecutive(tokens), packed)
dist.destroy_process_group()
sys.stdout.flush()
os._exit(0)  # gloo's threads may still be freeing tensors, and would abort a Python that shuts down
