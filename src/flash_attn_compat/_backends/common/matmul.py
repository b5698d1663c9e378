"""A matrix product whose sums run over tokens, and so may be of any length."""

from functools import reduce

import torch
from torch import Tensor

# On Apple's M1 and M2 GPUs, a product that sums 32767 terms or more adds in memory from beyond its operands.
MAX_TERMS = 2**14


def long_matmul(a: Tensor, b: Tensor) -> Tensor:
    return reduce(torch.add, map(torch.matmul, a.split(MAX_TERMS, -1), b.split(MAX_TERMS, -2)))
