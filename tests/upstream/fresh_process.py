"""Run by test_private_names.py: what importing the package loads, and then `torch.ops.flash_attn`."""

import sys
from importlib import import_module

import torch
from torch.testing import assert_close

from flash_attn_compat import flash_attn_interface as fa2

lazy = ("ops", "losses", "modules", "utils", "layers", "cute", "flash_attention", "flash_attn_triton")
lazy += ("_integrations.alias.modules",)
assert [name for name in lazy if f"flash_attn_compat.{name}" in sys.modules] == []

for _ in range(2):
    import_module("flash_attn_compat._integrations.alias.modules.torch_ops").register()
ops, cu_seqlens = torch.ops.flash_attn, torch.tensor([0, 5, 10], dtype=torch.int32)
qkv, dout = torch.randn(3, 2, 5, 2, 8, requires_grad=True), torch.randn(2, 5, 2, 8)
expected = fa2.flash_attn_func(*qkv, causal=True, softmax_scale=0.3)
(gradient,) = torch.autograd.grad(expected, qkv, dout)
options = 0.0, 0.3, True, -1, -1, 0.0, None, False

out, lse, _, rng_state = ops._flash_attn_forward.default(*qkv.detach(), *options)
buffers = torch.empty_like(gradient)
ops._flash_attn_backward(dout, *qkv.detach(), out, lse, *buffers, *options, rng_state)
assert_close((out, buffers), (expected, gradient))

packed, lengths, buffers = qkv.detach().flatten(1, 2), (cu_seqlens, cu_seqlens, 5, 5), torch.empty(3, 10, 2, 8)
out, lse, _, _ = ops._flash_attn_varlen_forward(*packed, *lengths, *options[:3])
ops._flash_attn_varlen_backward(dout.flatten(0, 1), *packed, out, lse, *buffers, *lengths, *options)
assert_close((out, buffers), (expected.flatten(0, 1), gradient.flatten(1, 2)))


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def a_projects_own(q: torch.Tensor) -> torch.Tensor:
    return -q


assert_close(a_projects_own(dout), -dout)
