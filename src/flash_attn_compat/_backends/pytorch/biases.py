"""The one additive bias that an operator takes, for a piece of a call: its masks, ALiBi and its own bias."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.attention.features import has_tensor_masks
from ..._core.attention.masking import entries, visible_keys
from ..._core.attention.quantization import without_repeats
from ..._core.attention.request import Request
from ..._core.attention.sequences import Sequence
from .operands import Operands


class Region(NamedTuple):
    """Of the scores."""

    sequences: slice
    queries: slice
    keys: slice

    def of(self, x: Tensor) -> Tensor:
        """A view of a mask or a bias, with size 1 along the axes that it broadcasts."""
        x, index = without_repeats(x), (self.sequences, slice(None), self.queries, self.keys)
        return x[tuple(slice(None) if size == 1 else part for size, part in zip(x.shape, index, strict=True))]


def bias_of(request: Request, region: Region, first: Sequence, operands: Operands) -> tuple[Tensor, Tensor | None]:
    """The bias (sequence, head, query, key), and which of its rows see no key.

    Operators disagree on such rows, so those see every key instead, and the caller must zero what comes of them.
    """
    mask, scores, device = request.mask, request.scores, request.q.device
    sequence, query, key = (torch.arange(part.start, part.stop, device=device) for part in region)
    lag = first.seqlen_k - first.seqlen_q
    diagonal = query[:, None] + lag
    low, high = visible_keys(request, diagonal, first.seqlen_k)
    if mask.key_ranges is not None:
        ranges = region._replace(keys=slice(None)).of(mask.key_ranges[..., None, first.q_start :, :])
        low, high = low.maximum(ranges[..., :1]), high.minimum(ranges[..., -1:])
    visible = (key >= low) & (key < high)
    if mask.attn_mask is not None:
        visible = visible & region.of(mask.attn_mask)
    if mask.tree_mask is not None:
        tree = entries(mask.tree_mask[:, None], sequence.view(-1, 1, 1, 1), query[:, None], key - lag)
        visible = visible & ((key < lag) | tree)

    bias = torch.zeros((), dtype=operands.dtype, device=device)
    if scores.attn_bias is not None:
        bias = region.of(scores.attn_bias).to(operands.dtype)
    if scores.alibi_slopes is not None:
        slopes = scores.alibi_slopes.expand(request.batch, -1)[region.sequences]
        bias = bias - slopes.to(operands.dtype)[..., None, None] * (diagonal - key).abs()
    bias, empty = bias.where(visible, -torch.inf), None
    if has_tensor_masks(request):
        empty = bias.amax(-1, keepdim=True) == -torch.inf
        bias.masked_fill_(empty, 0)
    if spare := -len(key) % operands.alignment:  # they keep the rows aligned
        bias = torch.nn.functional.pad(bias, (0, spare))
    return bias.contiguous()[..., : len(key)].expand(len(sequence), request.heads, -1, -1), empty
