"""A script that needs CUDA and has a fault: its loss is NaN. docs/cuda-programs.md finds the cause on a laptop."""

import torch
from flash_attn import flash_attn_func
from torch import nn


class Attention(nn.Module):
    def __init__(self, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.qkv = nn.Linear(64, 3 * 64, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 32)).unbind(2)
        if self.layer_idx == 2:
            q = q / q.norm(dim=-1, keepdim=True)  # the fault: q is zero for a padding token
        return x + flash_attn_func(q.to(v.dtype), k, v, causal=True).flatten(2)


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(100, 64, padding_idx=0), *map(Attention, range(4))).cuda()
tokens = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 3]], device="cuda")
with torch.autocast("cuda", torch.bfloat16):
    print("loss", model(tokens).square().mean().item())
