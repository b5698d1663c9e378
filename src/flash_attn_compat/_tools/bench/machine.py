"""What the benchmark runs on, and what that can do at best."""

import platform
from pathlib import Path
from typing import Any

import torch

from ..._backends import cpu
from .shapes import DTYPE_NAMES


def describe(device: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return {
        "processor": fields.get("model name") or platform.processor() or platform.machine(),
        "family": fields.get("cpu family"),
        "instruction_set": cpu.instruction_set() or None,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
    }


def measure_limits() -> dict[str, float]:
    """The rate of the fastest instruction that could serve each dtype, and of reads. Empty without the extension."""
    if not cpu.instruction_sets():
        return {}
    peaks = {f"{name}_gflops": cpu.peak_gflops(dtype) for dtype, name in DTYPE_NAMES.items()}
    return peaks | {"read_gb_per_s": cpu.read_bandwidth()}
