"""Appends whose lengths, rows or pages lead nowhere. On a GPU nothing has checked them."""

import torch

from flash_attn_compat._core.attention.request import Request

# What is wrong, and how many of its three tokens each of the two sequences can store.
STRAYS = {
    "page -1": ({"block_table": [[0, 1], [2, -1]], "seqused_k": [0, 6]}, (3, 2)),
    "no page at all": ({"block_table": [[-1, -1], [-1, -1]]}, (0, 0)),
    "page past the pool": ({"block_table": [[0, 1], [4, 3]]}, (3, 0)),
    "page beyond 32 bits": ({"block_table": [[2**32 + 2, 1], [2, 3]]}, (0, 3)),
    "row -1": ({"cache_batch_idx": [0, -1]}, (3, 0)),
    "row past the table": ({"cache_batch_idx": [0, 2], "block_table": [[0, 1], [2, 3]]}, (3, 0)),
    "nearly full": ({"seqused_k": [0, 7]}, (3, 1)),
    **{f"length {n}": ({"seqused_k": [0, n]}, (3, 0)) for n in (-3, 8, 2**31 - 1, 2**32, 2**63 - 1)},
}


def check_strays(kernel, name):
    wrong, stored = STRAYS[name]
    k, v = torch.zeros(2, 4, 8, 1, 16)
    new = torch.tensor([1.0, 2.0]).view(2, 1, 1, 1).expand(2, 3, 1, 16)
    indices = {field: torch.tensor(x) for field, x in ({"seqused_k": [0, 0]} | wrong).items()}
    lengths = kernel.forward(Request.of(new, k, v, k_new=new, v_new=new, **indices)).seqused_k
    assert torch.equal(k, v) and not k[3].any(), "the last page belongs to another sequence"
    assert ((k[..., 0] == 1).sum(), (k[..., 0] == 2).sum()) == stored and 0 <= lengths[1] <= 16
