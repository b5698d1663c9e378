"""The size of a workload, and its variations."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shape:
    tokens: int  # of the longest sequence
    heads: int
    heads_k: int
    head_dim: int
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    causal: bool = True
    device: str = "cpu"
    quick: bool = False  # too small to judge speed by, so peers are not compiled

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.batch} x {self.tokens} tokens, {self.heads}/{self.heads_k} heads, D {self.head_dim}, {dtype}"

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, device=self.device).to(self.dtype)

    def qkv(self, *leading: int) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (self.random(*leading, heads, self.head_dim) for heads in (self.heads, self.heads_k, self.heads_k))
        return q, k, v

    def flops(self, pairs: float) -> float:
        """Of a forward pass in which each head sees this many query-key pairs."""
        return 4 * pairs * self.heads * self.head_dim

    def shrunk(self) -> "Shape":
        heads_k = min(self.heads_k, 2)
        heads = heads_k * (self.heads // self.heads_k)
        tokens = min(self.tokens, 160)
        return replace(self, tokens=tokens, batch=min(self.batch, 2), heads=heads, heads_k=heads_k, quick=True)

    def nearby(self) -> dict[str, "Shape"]:
        """What a kernel that was tuned to the table alone would be slow on."""
        variations = {"odd length": replace(self, tokens=self.tokens * 15 // 16 + 1 | 1)}
        for group in 3, 7:
            heads_k = max(1, round(self.heads / group))
            variations[f"groups of {group}"] = replace(self, heads=group * heads_k, heads_k=heads_k)
        variations["D 80"] = replace(self, head_dim=80)
        return {name: shape for name, shape in variations.items() if shape != self}
