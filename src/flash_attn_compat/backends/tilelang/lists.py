"""A `block_mask` or `block_indices` as sorted lists of the kept blocks, by queries and by keys.

The lists depend on that tensor alone, so those of a prepared one serve every layer. Without a host read, the number
of blocks that a mask keeps is unknown. Its lists then have room for all, and a prepared mask's for those kept.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakTensorKeyDictionary

MOST_BLOCKS = 2**23  # of keys in one sequence

prepared: Any = WeakTensorKeyDictionary()  # for each tensor that `prepare_blocks` returned, the tables made from it


class Lists(NamedTuple):
    """Lists of items from 0 to `width`, end to end."""

    keys: Tensor  # list * width + item, ascending up to a filler that lies beyond every range
    items: Tensor  # int32
    width: int

    @classmethod
    def of(cls, keys: Tensor, width: int) -> "Lists":
        return cls(keys, keys.remainder(width).int(), width)

    def ranges(self, lists: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """(blocks, choosers, 2): where the items from `low` to before `high` lie. The bounds are (blocks,)."""
        bounds = torch.stack([low, high.maximum(low)], -1).clamp(0, self.width)
        return torch.searchsorted(self.keys, lists[..., None] * self.width + bounds[:, None], out_int32=True)

    def subdivided(self, pieces: int) -> "Lists":
        if pieces == 1:
            return self
        keys = self.keys[:, None] * pieces + torch.arange(pieces, device=self.keys.device)
        return Lists.of(keys.flatten(), self.width * pieces)


def mask_lists(mask: Tensor, exact: bool) -> Lists:
    """One list for each row of the mask."""
    flat, size = mask.flatten(), mask.numel()
    if exact:  # with one entry that belongs to no list, because a kernel takes no empty tensor
        return Lists.of(pad(flat.nonzero().flatten(), (0, 1), value=size), mask.shape[-1])
    return Lists.of(torch.nonzero_static(flat, size=size, fill_value=size).flatten(), mask.shape[-1])


def index_lists(indices: Tensor) -> Lists:
    """One list of key blocks for each (token, chooser). What selects nothing becomes a block that no sequence has."""
    blocks = indices.flatten(0, -2).long().clamp(-1, MOST_BLOCKS).sort().values
    first_of_its_kind = blocks > pad(blocks, (1, 0), value=-1)[:, :-1]
    blocks = blocks.where(first_of_its_kind, MOST_BLOCKS).sort().values
    starts = torch.arange(len(blocks), device=blocks.device) * (MOST_BLOCKS + 1)
    return Lists.of((starts[:, None] + blocks).flatten(), MOST_BLOCKS + 1)


def reader_lists(indices: Tensor) -> Lists:
    """One list of tokens for each (key block, chooser)."""
    tokens, choosers = indices.shape[:-2].numel(), indices.shape[-2]
    blocks = index_lists(indices).items.view(tokens, choosers, -1).long()
    lists = blocks * choosers + torch.arange(choosers, device=blocks.device)[:, None]
    keys = lists * tokens + torch.arange(tokens, device=blocks.device)[:, None, None]
    return Lists.of(keys.flatten().sort().values, tokens)
