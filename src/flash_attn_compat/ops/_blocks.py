"""Working in fp32 on a block of rows at a time, so that no fp32 copy of a whole 16-bit tensor is made.

A function that does so also has a formula in ordinary operators. That one serves compilers, transforms and second
derivatives, which cannot follow writes to a reused buffer.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._core.dispatch.tensors import is_plain, is_traced, runs_eagerly

# Elements in a block. A CPU thread's share stays in its caches, and each share outweighs the cost of starting kernels.
CPU_BLOCK, _ACCELERATOR_BLOCK = 2**19, 2**26


def may_use_function(*tensors: Tensor | None) -> bool:
    """Whether one of our autograd functions can serve. A dispatch mode has no say, since a checkpoint may make only one
    of its passes under it, and both must save alike. The function itself then uses its formula.
    """
    return not is_traced(by_modes=False) and all(x is None or is_plain(x) for x in tensors)


def repays_blocks(x: Tensor, *others: Tensor | None) -> bool:
    return not is_traced(by_modes=False) and x.numel() > CPU_BLOCK and may_use_function(x, *others)


def widened(x: Tensor, dtype: torch.dtype, result: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """A copy of each block of x (rows, width) to work on. It lies in the `result` to be, if that has the dtype."""
    rows, width = x.shape
    # On a CPU, PyTorch gives each thread whole rows.
    step = torch.get_num_threads() * -(-CPU_BLOCK // width) if x.is_cpu else -(-_ACCELERATOR_BLOCK // width)
    buffer = result if result is not None and result.dtype == dtype else x.new_empty(x[:step].shape, dtype=dtype)
    for start in range(0, rows, step):
        block = slice(start, start + step)
        yield block, buffer[block if buffer is result else slice(rows - start)].copy_(x[block])


def needs_formula(*gradients: Tensor | None) -> bool:
    """Whether a backward pass is itself being differentiated, traced or batched."""
    return torch.is_grad_enabled() or not all(x is None or has_values(x) for x in gradients)


def has_values(gradient: Tensor) -> bool:
    try:
        return runs_eagerly([gradient]) and gradient.data_ptr() >= 0
    except RuntimeError:  # the gradients of `is_grads_batched` look plain, and have no memory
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
