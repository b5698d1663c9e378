"""Between padded batches and sequences laid end to end, with flash-attn's names and signatures."""

import torch
from einops import rearrange, repeat
from torch import Tensor
from torch.nn.functional import pad

from ._core.checks import INDICES, check_dtype, check_shape
from ._core.dispatch.tensors import check_readable

__all__ = [
    "IndexFirstAxis",
    "IndexFirstAxisResidual",
    "IndexPutFirstAxis",
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "rearrange",  # callers take these two from here, because upstream's module happens to import them
    "repeat",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
    "unpad_input_legacy",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    check_readable("input", input)
    _check_indices(indices, None)
    return input.index_select(0, indices.to(input.device))


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` at `indices`, and `input` for a residual branch."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    check_readable("values", values)
    _check_indices(indices, values.shape[0])
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: from (total, ...) to (batch, seqlen, ...), with zeros as padding."""
    check_readable("hidden_states", hidden_states)
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keep the tokens of hidden_states (batch, seqlen, ...) where attention_mask (batch, seqlen) is nonzero.

    `unused_mask` marks more tokens to keep, which do not count as used.
    Returns (tokens, their indices in batch * seqlen, cu_seqlens, max_seqlen, the tokens used in each sequence).
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    kept = used = attention_mask.bool()
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        kept = used | unused_mask.bool()
    return *_unpad(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_legacy(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` as it was before flash-attn 2.7, without the fifth value."""
    return unpad_input(hidden_states, attention_mask)[:4]


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that hold several sequences. The row [2, 3, 0, 0, 0, 0] means 2 tokens, 3 tokens, and 1 of padding.

    Returns (tokens, their indices in batch * seqlen, cu_seqlens, max_seqlen).
    """
    lengths = attention_mask_in_length
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    totals, seqlen = lengths.sum(-1, keepdim=True), lengths.shape[1]
    if (bad := ((lengths < 0) | (totals > seqlen)).any(-1)).any():
        row = int(bad.nonzero()[0])
        raise ValueError(
            f"attention_mask_in_length[{row}] holds {lengths[row][lengths[row] != 0].tolist()}; "
            f"lengths must not be negative, and must add up to at most {seqlen}"
        )
    return _unpad(hidden_states, torch.arange(seqlen, device=lengths.device) < totals, lengths[lengths != 0])


# Upstream's autograd functions, for callers of `.apply`. PyTorch differentiates ours by itself.
class IndexFirstAxis:
    apply = staticmethod(index_first_axis)


class IndexFirstAxisResidual:
    apply = staticmethod(index_first_axis_residual)


class IndexPutFirstAxis:
    apply = staticmethod(index_put_first_axis)


def _unpad(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    lengths = pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    check_readable("hidden_states", hidden_states)
    check_readable(name, mask)
    if hidden_states.dim() < 2:
        raise ValueError(f"hidden_states has shape {tuple(hidden_states.shape)}; it must be (batch, seqlen, ...)")
    check_shape(name, mask, batch=hidden_states.shape[0], seqlen=hidden_states.shape[1])


def _check_indices(indices: Tensor, total: int | None) -> None:
    check_readable("indices", indices)
    check_dtype("indices", indices, INDICES)
    check_shape("indices", indices, total=total)
