"""PyTorch's setting for the precision of fp32 matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .dispatch import torch_private


def as_precise_as(dtype: torch.dtype) -> torch.dtype:
    """The dtype whose rounding a result may carry. "medium" lowers fp32 to bf16, and "high" changes nothing."""
    if dtype is not torch.float32:
        return dtype
    setting = torch_private.fp32_precision("mkldnn", "matmul")
    return torch.bfloat16 if setting in ("medium", "bf16") else dtype


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
