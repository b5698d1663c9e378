"""PyTorch's setting for the precision of fp32 matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Since PyTorch 2.9 each device has a setting, and asking for the common one raises if they differ.
_ON_THE_CPU = getattr(torch.backends.mkldnn, "matmul", None)


def as_precise_as(dtype: torch.dtype) -> torch.dtype:
    """The dtype whose rounding a result may carry. "medium" lowers fp32 to bf16, and "high" changes nothing."""
    if dtype is not torch.float32:
        return dtype
    setting = _ON_THE_CPU.fp32_precision if _ON_THE_CPU else torch.get_float32_matmul_precision()
    return torch.bfloat16 if setting in ("medium", "bf16") else dtype


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
