"""From a Result to what a signature returns, or writes into the caller's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import check_device, check_dtype, check_tensor


def fa2_lse(lse: Tensor | None) -> Tensor:
    """FA2 marks a row that sees no key with +inf."""
    assert lse is not None
    return lse.float().where(lse != -torch.inf, torch.inf)


def check_buffer(name: str, buffer: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    """For a tensor that the caller wants filled."""
    check_tensor(name, buffer)
    check_device(name, buffer, device)
    check_dtype(name, buffer, (dtype,))
    if buffer.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(buffer.shape)}; it must be {tuple(shape)}")
