"""Working in fp32 on a block of rows at a time, so that no fp32 copy of a whole 16-bit tensor is made.

A function that does so also has a formula in ordinary operators. That one serves compilers, transforms and second
derivatives, which cannot follow writes to a reused buffer.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._core.dispatch.tensors import runs_eagerly

# Elements in a block. A CPU thread's share stays in the cache, and a GPU's outweighs the cost of launching kernels.
CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**26


def repays_blocks(x: Tensor, *others: Tensor | None) -> bool:
    return runs_eagerly(t for t in (x, *others) if t is not None) and x.numel() > CPU_BLOCK


def rows_per_block(x: Tensor, width: int) -> int:
    if x.is_cpu:  # PyTorch gives each thread whole rows
        return torch.get_num_threads() * -(-CPU_BLOCK // width)
    return -(-_ACCELERATOR_BLOCK // width)


def widened(x: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Each block of x (rows, width), copied into one buffer, which the caller may overwrite."""
    step = rows_per_block(x, x.shape[1])
    buffer = x.new_empty(min(step, len(x)), x.shape[1], dtype=dtype)
    for index, block in enumerate(x.split(step)):
        yield slice(index * step, (index + 1) * step), buffer[: block.shape[0]].copy_(block)


def needs_formula(*gradients: Tensor | None) -> bool:
    """Whether a backward pass is itself being differentiated, traced or batched."""
    given = [x for x in gradients if x is not None]
    if torch.is_grad_enabled() or not runs_eagerly(given):
        return True
    try:
        for x in given:
            x.data_ptr()
    except RuntimeError:  # the gradients of `is_grads_batched` look plain, and have no memory
        return True
    return False


def formula_gradients(
    formula: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], doutputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Autograd's own gradients of `formula(*inputs)`."""
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        views = [x if x is None else x.view_as(x) for x in inputs]  # one input may have been computed from another
        pairs = [(y, dy) for y, dy in zip(formula(*views), doutputs, strict=True) if dy is not None and y.requires_grad]
    wanted = {place: x for place, x in enumerate(views) if pairs and x is not None and x.requires_grad}
    if not wanted:
        return [None] * len(inputs)
    outputs, given = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, list(wanted.values()), given, create_graph=records, allow_unused=True)
    return list(map(dict(zip(wanted, found, strict=True)).get, range(len(inputs))))


def is_readable(x: Tensor) -> bool:
    """Whether x's values can be checked without stalling a device or breaking a graph."""
    return x.is_cpu and runs_eagerly([x])


def wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, whose own cost is as much as a decoding step's whole norm."""
    return x if x.dtype == dtype else x.to(dtype=dtype)
