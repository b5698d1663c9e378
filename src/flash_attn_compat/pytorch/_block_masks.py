"""From a `BlockMask` to our masks. Nothing is cached, because a `mask_mod` may capture tensors that change."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask
from torch.overrides import TorchFunctionMode

from .._core.mirror.fa4_masks import listed

_PAIRS_AT_ONCE = 2**22  # bounds the temporaries of a mask_mod


def _blocks(mask: Any) -> tuple[Tensor, Tensor]:
    """The partial and the full ones."""
    rows, columns = (-(-length // size) for length, size in zip(mask.seq_lengths, mask.BLOCK_SIZE, strict=True))
    partial = listed(mask.kv_num_blocks, mask.kv_indices, mask.kv_indices, columns)[:, :, :rows]
    full = listed(mask.full_kv_num_blocks, mask.full_kv_indices, mask.kv_indices, columns)[:, :, :rows]
    return partial & ~full, full


def as_dense_mask(mask: Any, batch: int, heads: int) -> dict[str, Any]:
    """For a graph, whose shapes cannot depend on values."""
    (queries, keys), (block_q, block_k), device = mask.seq_lengths, mask.BLOCK_SIZE, mask.kv_indices.device
    rows, columns = torch.arange(queries, device=device) // block_q, torch.arange(keys, device=device) // block_k
    partial, full = (x[:, :, rows[:, None], columns] for x in _blocks(mask))
    return {
        "attn_mask": full | (partial & _unexpanded(create_mask(mask.mask_mod, batch, heads, queries, keys, device)))
    }


@torch.no_grad()
def as_masks(mask: Any, batch: int, heads: int) -> dict[str, Any]:
    """`mask_mod` is asked about the partial blocks alone.

    Most masks are the listed blocks, cut to one range of keys for each query. Only the others take a byte per pair.
    """
    partial, full = _blocks(mask)
    size = tuple(map(min, mask.BLOCK_SIZE, mask.seq_lengths))
    masks = {"block_mask": partial | full, "block_size": size}
    if not partial.any():
        return masks
    partial, full, _ = torch.broadcast_tensors(partial, full, _probe(mask, batch, heads))
    where = partial.nonzero()
    tiles = _tiles(mask, where, size)
    if (ranges := _ranges(tiles, where, full, *mask.seq_lengths)) is not None:
        return masks | {"key_ranges": ranges}
    dense = full.new_ones(*full.shape[:3], size[0], full.shape[3], size[1])
    dense[where[:, 0], where[:, 1], where[:, 2], :, where[:, 3]] = tiles
    return masks | {"attn_mask": dense.flatten(4).flatten(2, 3)[..., : mask.seq_lengths[0], : mask.seq_lengths[1]]}


class _ScalarIndices(TorchFunctionMode):
    """Indexing would read a scalar's value, which vmap forbids. PyTorch's own such mode takes milliseconds a call."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple | list) else (args[1],)
            if all(isinstance(index, Tensor) for index in indices):
                return torch.ops.aten.index(args[0], indices)
        return function(*args, **(kwargs or {}))


def _probe(mask: Any, batch: int, heads: int) -> Tensor:
    """(batch or 1, heads or 1, 1, 1), by what `mask_mod` reads."""
    ask = torch.vmap(torch.vmap(mask.mask_mod, (None, 0, None, None)), (0, None, None, None))
    b, h = (torch.arange(size, device=mask.kv_indices.device) for size in (batch, heads))
    with _ScalarIndices():
        return _unexpanded(ask(b, h, b[0], b[0]))[..., None, None]


def _unexpanded(allowed: Tensor) -> Tensor:
    """vmap expands its result along an axis that the function does not read."""
    return allowed[: None if allowed.stride(0) else 1, : None if allowed.stride(1) else 1].bool()


def _tiles(mask: Any, where: Tensor, size: tuple[int, ...]) -> Tensor:
    """(block, query, key): what `mask_mod` allows in these blocks. Past the last key it allows nothing."""
    ask = torch.vmap(torch.vmap(torch.vmap(mask.mask_mod, (None, None, None, 0)), (None, None, 0, None)))
    (queries, keys), tiles = mask.seq_lengths, []
    for some in where.split(max(1, _PAIRS_AT_ONCE // (size[0] * size[1]))):
        query, key = (some[:, 2 + axis, None] * n + torch.arange(n, device=some.device) for axis, n in enumerate(size))
        with _ScalarIndices():
            allowed = ask(some[:, 0], some[:, 1], query.clamp(max=queries - 1), key.clamp(max=keys - 1))
        tiles.append(allowed.bool() & (key < keys)[:, None])
    return torch.cat(tiles) if len(tiles) > 1 else tiles[0]


def _ranges(tiles: Tensor, where: Tensor, full: Tensor, queries: int, keys: int) -> Tensor | None:
    """Each query's keys [first, end), which all heads share. None if a partial block has a hole in that range."""
    (_, block_q, block_k), (batch, _, rows, columns) = tiles.shape, full.shape
    narrow = torch.uint8 if block_k < 256 else torch.int32
    bits, steps = tiles.view(torch.uint8), torch.arange(1, block_k + 1, device=tiles.device, dtype=narrow)
    count = bits.sum(-1, dtype=narrow)
    start, row = where[:, 3:] * block_k, where[:, 0] * rows + where[:, 2]
    first = (start + block_k - (bits * steps.flip(0)).amax(-1)).masked_fill_(count == 0, keys)
    end = (start + (bits * steps).amax(-1)).masked_fill_(count == 0, 0)

    is_full, starts = (
        rearrange(full.any(1), "b row k -> (b row) k"),
        torch.arange(columns, device=full.device) * block_k,
    )
    bounds = []
    for in_tiles, in_full, reduction in (
        (first, starts.where(is_full, keys).amin(1), "amin"),
        (end, (starts + block_k).where(is_full, 0).amax(1).clamp(max=keys), "amax"),
    ):
        bound = in_full[:, None].repeat(1, block_q)
        bounds.append(bound.scatter_reduce_(0, row[:, None].expand(-1, block_q), in_tiles, reduction))
    covered = bounds[1][row].minimum(start + block_k) - bounds[0][row].maximum(start)
    if (covered.clamp(min=0) != count).any():
        return None
    return torch.stack(bounds, -1).view(batch, -1, 2)[:, :queries].int()
