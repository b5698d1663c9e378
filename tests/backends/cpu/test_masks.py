"""What the cpu backend promises of masks beside their values: the same bits anywhere, and linear memory."""

import math
from pathlib import Path

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.cpu import attention

from .jobs import assert_succeeds_in_child, linux_only

QUERY, KEY = torch.arange(300)[:, None], torch.arange(700)
OPTIONS = {
    "random": lambda: {"attn_mask": torch.rand(1, 4, 300, 700) < 0.5},
    "documents": lambda: {"attn_mask": (QUERY // 90 == KEY // 210)[None, None]},
    "gaps": lambda: {"attn_mask": ((KEY < 4) | (KEY // 100 == 3) | (KEY > QUERY + 380))[None, None]},
    "bias": lambda: {"attn_bias": torch.randn(1, 4, 300, 700).masked_fill(KEY > QUERY + 400, -math.inf)},
    "bias of each key": lambda: {"attn_bias": torch.randn(1, 4, 1, 700)},
    "bias of all heads": lambda: {"attn_bias": torch.randn(1, 1, 300, 700)},
    "bias of each head": lambda: {"attn_bias": torch.randn(1, 4, 1, 1)},
    "ranges": lambda: {"key_ranges": torch.randint(701, (1, 300, 2))},
    "tree": lambda: {"tree_mask": torch.rand(1, 300, 300) < 0.1},
    "tokens": lambda: {"block_indices": torch.randint(700, (1, 300, 1, 150)), "block_size": 1},
}


@pytest.mark.parametrize("queries", [2, 300])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_sequence_has_the_same_bits_in_any_batch_and_on_any_threads(name, queries, threads):
    dtype = [torch.bfloat16, torch.float16, torch.float32][len(name) % 3]
    tensors = {
        x: torch.randn(1, *size, 32).to(dtype)
        for x, size in zip("qkv", [(queries, 4), (700, 2), (700, 2)], strict=True)
    }
    tensors |= OPTIONS[name]()
    options = {"block_size": tensors.pop("block_size", None), "backend": "cpu"}
    for field in tensors.keys() - set("qkv"):
        x = tensors[field]
        tensors[field] = x[:, :, :queries] if field.startswith("attn") else x[:, :queries]
    if name == "tree":
        tensors["tree_mask"] = tensors["tree_mask"][..., :queries]
    results = []
    for batch, count in (1, 1), (1, 7), (3, 2):
        threads(count)
        inputs = {field: torch.cat([x.flip(1)] * (batch - 1) + [x]) for field, x in tensors.items()}
        leaves = [x.requires_grad_() for x in inputs.values() if x.is_floating_point()]
        out = fa.flash_attn_func(**inputs, **options)
        results.append([x[-1] for x in (out, *torch.autograd.grad(out, leaves, out.detach()))])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(1, 1, 300, 300), (4, 300, 300), (300,)], ids=str)
@pytest.mark.parametrize("at_once", [1, 2 * 300**2])
def test_the_gradient_of_a_shared_bias_is_the_sum_in_any_number_of_rounds(shape, at_once, threads, monkeypatch):
    monkeypatch.setattr(attention, "_BIAS_ENTRIES_AT_ONCE", at_once)
    q, k, v = torch.randn(3, 3, 300, 4, 8)
    bias, found = torch.randn(shape, requires_grad=True), []
    for count, backend in (1, "cpu"), (5, "cpu"), (1, "vanilla"):
        threads(count)
        out = fa.flash_attn_func(q, k[:, :, :2], v[:, :, :2], window_size=(200, 0), attn_bias=bias, backend=backend)
        found += torch.autograd.grad(out, bias, q)
    assert torch.equal(found[0], found[1])
    torch.testing.assert_close(found[0], found[2], rtol=1e-4, atol=1e-4)


def train_in_little_memory():
    import resource

    torch.set_num_threads(1)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(1, 2**14, 2, 8)] * 3 + [(1, 2, 1, 2**14)]]
    everything = torch.ones((), dtype=torch.bool).expand(1, 2, 2**14, 2**14)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**28, resource.getrlimit(resource.RLIMIT_AS)[1]))
    fa.flash_attn_func(*leaves[:3], window_size=(99, 0), attn_bias=leaves[3], attn_mask=everything).sum().backward()
    assert leaves[3].grad.any()


@linux_only
def test_a_broadcast_mask_and_bias_are_never_expanded():
    assert_succeeds_in_child("spawn", train_in_little_memory)
