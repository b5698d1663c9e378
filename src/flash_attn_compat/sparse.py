"""Ways to choose blocks: they make the `block_indices` and `block_mask` that the attention functions take."""

import torch
from einops import einsum, rearrange, reduce
from torch import Tensor
from torch.nn.functional import pad

from ._core.attention.prepared import prepared
from ._core.attention.sequences import lengths_between
from ._core.checks import FLOATS, INDICES, check_device, check_dtype, check_shape, integer
from ._core.dispatch.tensors import check_readable, without_autocast

__all__ = ["local_global_mask", "prepare_blocks", "topk_block_indices"]

_CHUNK_SCORES = 2**22  # held at once, which keeps memory linear in the tokens


@torch.no_grad()
def topk_block_indices(
    q: Tensor,
    k: Tensor,
    topk: int,
    block_size: int,
    *,
    causal: bool = False,
    local_blocks: int = 1,
    global_blocks: int = 0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Tensor:
    """`block_indices` for q and k: for each query and KV head, the `topk` blocks whose mean key scores highest.

    q and k are laid out as for `flash_attn_func`, or with both `cu_seqlens` as for `flash_attn_varlen_func`. The
    heads of a GQA group choose together, by their mean query. Among the `topk` are always the first `global_blocks`
    blocks, and the `local_blocks` that end with the query's own. With `causal`, no later key affects the choice.

    Returns int32 of q's leading axes + (heads_k, topk), with -1 where there are too few blocks.
    """
    topk, block_size = _count("topk", topk, 1), _count("block_size", block_size, 1)
    local_blocks, global_blocks = _count("local_blocks", local_blocks, 0), _count("global_blocks", global_blocks, 0)
    if local_blocks + global_blocks > topk:
        raise ValueError(f"topk is {topk}; it must cover local_blocks + global_blocks, {local_blocks + global_blocks}")
    _check_inputs(q, k, packed=cu_seqlens_q is not None or cu_seqlens_k is not None)
    indices = torch.full((*q.shape[:-2], k.shape[-2], topk), -1, dtype=torch.int32, device=q.device)
    calls = [(q, k, indices)]
    if q.dim() == 3:
        q_spans = _spans("cu_seqlens_q", cu_seqlens_q, len(q), None)
        k_spans = _spans("cu_seqlens_k", cu_seqlens_k, len(k), len(q_spans) + 1)
        calls = [(q[None, i], k[None, j], indices[None, i]) for i, j in zip(q_spans, k_spans, strict=True)]
    for queries, keys, chosen in calls:
        if keys.numel():
            without_autocast(q, _choose, queries, keys, chosen, block_size, causal, local_blocks, global_blocks)
    return indices


def local_global_mask(
    seqlen_q: int,
    seqlen_k: int,
    block_size: int,
    *,
    local_blocks: int = 1,
    global_blocks: int = 1,
    causal: bool = False,
    device: torch.device | str | None = None,
) -> Tensor:
    """A `block_mask` that keeps a band along the diagonal, and the first `global_blocks` blocks of keys.

    The band holds each query's own block, and `local_blocks - 1` more on each side. Queries line up with the last
    keys, as they do under `causal`. With `causal`, the mask drops the tiles that lie wholly in the future; the
    attention call still needs `causal=True`. Without it, the queries in the global blocks also see every key.

    Returns bool (1, 1, q_blocks, k_blocks).
    """
    seqlen_q, seqlen_k = _count("seqlen_q", seqlen_q, 0), _count("seqlen_k", seqlen_k, 0)
    local_blocks, global_blocks = _count("local_blocks", local_blocks, 0), _count("global_blocks", global_blocks, 0)
    block_size = _count("block_size", block_size, 1)
    starts = torch.arange(0, seqlen_q, block_size, device=device)[:, None]
    # The own blocks of a tile's first and last query.
    first = (starts + seqlen_k - seqlen_q) // block_size
    last = ((starts + block_size).clamp(max=seqlen_q) - 1 + seqlen_k - seqlen_q) // block_size
    block = torch.arange(-(-seqlen_k // block_size), device=device)
    band = (block > first - local_blocks) & (block < last + local_blocks) & (local_blocks > 0)
    mask = band | (block < global_blocks)
    mask = mask & (block <= last) if causal else mask | (first.clamp(min=0) < global_blocks) & (last >= 0)
    return mask[None, None]


def prepare_blocks(blocks: Tensor) -> Tensor:
    """A copy of a `block_mask` or `block_indices` that many calls will share, such as every layer of a model.

    The GPU's kernels build their tables once for the copy, and again only after it is written to.
    """
    check_readable("blocks", blocks)
    if torch.compiler.is_compiling():
        return blocks.clone()
    with torch.inference_mode(False):  # an inference tensor does not count its writes
        copy = blocks.clone()
    prepared[copy] = {}
    return copy


def _choose(
    q: Tensor, k: Tensor, indices: Tensor, block_size: int, causal: bool, local_blocks: int, global_blocks: int
) -> None:
    """Fill indices (batch, seqlen_q, heads_k, topk)."""
    (batch, seqlen_k, heads_k, _), seqlen_q = k.shape, q.shape[1]
    dtype = torch.promote_types(q.dtype, torch.float32)
    block = torch.arange(-(-seqlen_k // block_size), device=q.device)
    sums = pad(k, (0, 0, 0, 0, 0, -seqlen_k % block_size)).unflatten(1, (-1, block_size)).sum(2, dtype=dtype)
    pooled = sums / rearrange((seqlen_k - block * block_size).clamp(max=block_size), "block -> block 1 1")
    step = max(1, _CHUNK_SCORES // (batch * max(heads_k * len(block), q.shape[2] * q.shape[3])))
    for start in range(0, seqlen_q, step):
        queries = reduce(q[:, start : start + step].to(dtype), "b q (kv g) d -> b q kv d", "mean", kv=heads_k)
        scores = einsum(queries, pooled, "b q kv d, b block kv d -> b q kv block")
        diagonal = torch.arange(queries.shape[1], device=q.device) + start + seqlen_k - seqlen_q
        behind = rearrange(diagonal // block_size, "q -> q 1 1") - block
        always = (behind >= 0) & (behind < local_blocks) | (block < global_blocks)
        scores.masked_fill_(always, torch.inf)
        if causal:
            # The mean of a query's own block holds later keys, so that block is never chosen for its score.
            scores.masked_fill_((behind < 0) | (behind == 0) & ~always, -torch.inf)
        best, chosen = scores.topk(min(indices.shape[-1], len(block)))
        indices[:, start : start + step, :, : best.shape[-1]] = chosen.where(best != -torch.inf, -1)


def _count(name: str, value: int, least: int) -> int:
    if (count := integer(name, value)) < least:
        raise ValueError(f"{name} is {count}; it must be at least {least}")
    return count


def _check_inputs(q: Tensor, k: Tensor, packed: bool) -> None:
    for name, tensor in ("q", q), ("k", k):
        check_readable(name, tensor)
        check_dtype(name, tensor, FLOATS)
    check_device("k", k, q.device)
    tokens: dict[str, int | None] = {"total": None} if packed else {"batch": None, "seqlen": None}
    check_shape("q", q, **tokens, heads=None, head_dim=None)
    check_shape("k", k, **(tokens if packed else tokens | {"batch": len(q)}), heads_k=None, head_dim=q.shape[-1])
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"k has {k.shape[-2]} heads; that must divide the {q.shape[-2]} heads of q")


def _spans(name: str, cu_seqlens: Tensor | None, total: int, size: int | None) -> list[slice]:
    check_readable(name, cu_seqlens)
    assert cu_seqlens is not None
    check_dtype(name, cu_seqlens, INDICES)
    check_shape(name, cu_seqlens, **{"batch + 1": size or max(cu_seqlens.numel(), 1)})
    offsets = cu_seqlens.tolist()
    lengths_between(name, offsets, total)
    return list(map(slice, offsets, offsets[1:]))
