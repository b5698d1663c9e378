"""Our C++ vector kernels. Their source is in csrc."""

import torch

from ...core.attention.backend import Backend, Kernel
from ...core.attention.features import FEATURES
from ...core.attention.request import Facts
from . import extension
from .extension import instruction_set, instruction_sets, peak_gflops, read_bandwidth, use_instruction_set
from .kernel import CpuKernel

__all__ = ["BACKEND", "instruction_set", "instruction_sets", "peak_gflops", "read_bandwidth", "use_instruction_set"]


class Cpu(Backend):
    name = "cpu"
    devices = ("cpu",)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    features = frozenset(FEATURES)
    reads_on_host = True
    verified = "The four x86 builds ran natively against a float64 oracle, and the Arm build under emulation."

    def unavailable(self) -> str | None:
        return extension.load_error

    def kernel(self, facts: Facts) -> Kernel:
        return CpuKernel(facts)


BACKEND = Cpu()
