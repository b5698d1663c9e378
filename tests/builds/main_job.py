"""Run by an installed copy: prefill, training, decode and the delta rule against PyTorch. Prints what served them."""

import json

import torch
from torch.nn.functional import scaled_dot_product_attention

import flash_attn_compat as fa
from flash_attn_compat._backends import cpu
from flash_attn_compat.linear import chunk_gated_delta_rule

torch.manual_seed(0)
qkv = [x.requires_grad_() for x in torch.randn(3, 2, 150, 4, 64)]
q, k, v = (x.detach() for x in qkv)
out = fa.flash_attn_func(*qkv, causal=True)
expected = scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(1, 2)
step = fa.flash_attn_with_kvcache(q[:, -1:], k, v)
indices = torch.arange(5).expand(2, 150, 1, 5)
sparse = fa.flash_attn_func(q, k, v, causal=True, block_indices=indices, block_size=32)
torch.testing.assert_close(
    [out, step, sparse, *torch.autograd.grad(out, qkv, v)],
    [expected, expected[:, -1:], expected, *torch.autograd.grad(expected, qkv, v)],
    rtol=0,
    atol=2e-5,
)

gates = torch.rand(2, 150, 4)
outs = (chunk_gated_delta_rule(q, k / 8, v, -gates, gates, backend=backend)[0] for backend in (None, "vanilla"))
torch.testing.assert_close(*outs)

backend = fa.explain(fa.flash_attn_func, q, k, v).backend
print(json.dumps({"file": fa.__file__, "backend": backend, "instruction_sets": cpu.instruction_sets()}))
