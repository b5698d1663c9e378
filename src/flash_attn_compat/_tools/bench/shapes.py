"""The size of a workload, and its variations."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Shape:
    tokens: int  # of the longest sequence
    heads: int
    heads_k: int
    head_dim: int
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    causal: bool = True
    queries: int | None = None  # if not one for each token
    shared: int = 0  # tokens at the start of every sequence, which lie in the same pages
    device: str = "cpu"
    quick: bool = False  # too small to judge speed by, so peers are not compiled

    def __str__(self) -> str:
        return f"{self.sizes}, {self.dtype_name}"

    @property
    def sizes(self) -> str:
        batch = f"{self.batch} x " if self.batch > 1 else ""
        tokens = f"{self.queries} on {self.tokens}" if self.queries else self.tokens
        shared = f" ({self.shared} shared)" if self.shared else ""
        return f"{batch}{tokens} tokens{shared}, {self.heads}/{self.heads_k} heads, D {self.head_dim}"

    @property
    def dtype_name(self) -> str:
        return DTYPE_NAMES[self.dtype]

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, device=self.device).to(self.dtype)

    def qkv(self, *leading: int) -> tuple[Tensor, Tensor, Tensor]:
        """The last of the leading axes counts the keys."""
        q = self.random(*leading[:-1], self.queries or leading[-1], self.heads, self.head_dim)
        k, v = (self.random(*leading, self.heads_k, self.head_dim) for _ in "kv")
        return q, k, v

    def ragged_lengths(self) -> list[int]:
        """Spaced logarithmically, from a 64th of the longest."""
        return [max(1, round(self.tokens * share)) for share in torch.logspace(-6, 0, self.batch, base=2).tolist()]

    def pairs(self, left: int = -1) -> int:
        """The query-key pairs that one head sees in the whole batch. A window's `left` side needs `causal`."""
        queries = self.queries or self.tokens
        if not self.causal:
            return self.batch * queries * self.tokens
        seen = torch.arange(self.tokens - queries, self.tokens) + 1
        return self.batch * int(seen.clamp(0, None if left < 0 else left + 1).sum())

    def flops(self, pairs: float) -> float:
        """Of a forward pass in which each head sees this many query-key pairs."""
        return 4 * pairs * self.heads * self.head_dim

    def shrunk(self) -> "Shape":
        heads_k = min(self.heads_k, 2)
        heads = heads_k * (self.heads // self.heads_k)
        tokens, queries, batch = min(self.tokens, 160), self.queries and min(self.queries, 40), min(self.batch, 2)
        small = replace(self, tokens=tokens, queries=queries, batch=batch, heads=heads, heads_k=heads_k, quick=True)
        return replace(small, shared=min(self.shared, tokens // 2))

    def nearby(self) -> dict[str, "Shape"]:
        """What a kernel that was tuned to the table alone would be slow on."""
        variations = {"odd length": replace(self, tokens=self.tokens * 15 // 16 + 1 | 1)}
        for group in 3, 7:
            heads_k = max(1, round(self.heads / group))
            variations[f"groups of {group}"] = replace(self, heads=group * heads_k, heads_k=heads_k)
        variations["D 80"] = replace(self, head_dim=80)
        return {name: shape for name, shape in variations.items() if shape != self}
