"""Reading and writing a few tokens of a large tensor, at a cost in proportion to those tokens.

The CPU and CUDA index any tensor without copying it. Other devices may not. Ascend's operators first make a strided
or expanded tensor contiguous, and leave indices of unequal shapes to the chip's slow scalar cores.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

Index = tuple[Any, ...]  # for the leading axes: perhaps an int, then integer tensors that broadcast together


def take(x: Tensor, index: Index) -> Tensor:
    """`x[index]`."""
    if x.is_cpu or x.is_cuda:
        return x[index]
    memory, places, shape = _contiguous_form(x, index)
    return memory[places].view(shape)


def put(x: Tensor, index: Index, values: Tensor) -> None:
    """`x[index] = values`, for values of exactly that shape."""
    if x.is_cpu or x.is_cuda:
        x.index_put_(index, values)
        return
    memory, places, _ = _contiguous_form(x, index)
    memory.index_put_(places, values.reshape(*places[0].shape, *memory.shape[len(places) :]))


def _contiguous_form(x: Tensor, index: Index) -> tuple[Tensor, Index, tuple[int, ...]]:
    """A contiguous view of x's memory, indices of one shape that select the same elements, and the shape of those."""
    if isinstance(index[0], int):
        x, index = x[index[0]], index[1:]
    index = torch.broadcast_tensors(*index)
    shape = (*index[0].shape, *x.shape[len(index) :])
    if x.is_contiguous():
        return x, index, shape
    axes = [(size, stride if size > 1 else 0) for size, stride in zip(x.shape, x.stride(), strict=True)]
    extent = 1 + sum((size - 1) * stride for size, stride in axes)
    run = 1  # the trailing elements that lie side by side
    while len(axes) > len(index) and (axes[-1][0] == 1 or axes[-1][1] == run):
        run *= axes.pop()[0]
    # Cut the memory into the widest rows that every run is made of.
    width = gcd(run, *(stride for _, stride in axes))
    rows: Any = sum(places.long() * (stride // width) for places, (_, stride) in zip(index, axes, strict=False))
    for size, stride in *axes[len(index) :], (run // width, width):
        if size > 1:
            rows = rows.unsqueeze(-1) + torch.arange(size, device=x.device) * (stride // width)
    return x.as_strided((extent // width, width), (width, 1)), (rows,), shape
