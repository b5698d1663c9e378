"""Our C++ vector kernels. Their source is in csrc."""

from .extension import (
    instruction_set,
    instruction_sets,
    peak_gflops,
    read_bandwidth,
    shares_thread_pool,
    use_instruction_set,
)

__all__ = [
    "instruction_set",
    "instruction_sets",
    "peak_gflops",
    "read_bandwidth",
    "shares_thread_pool",
    "use_instruction_set",
]
