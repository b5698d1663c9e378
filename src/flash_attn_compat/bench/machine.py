"""What the benchmark runs on, and what that can do at best."""

import platform
from pathlib import Path
from typing import Any

import torch

from ..backends.cpu import extension


def describe(device: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    machine: dict[str, Any] = {
        "processor": fields.get("model name") or platform.processor() or platform.machine(),
        "family": fields.get("cpu family"),
        "instruction_set": extension.instruction_set() or None,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
    }
    zen5 = (fields.get("vendor_id"), machine["family"]) == ("AuthenticAMD", "26")
    machine["targets"] = "Zen 5" if zen5 and machine["instruction_set"] == "avx512_bf16" else "general"
    return machine


def measure_limits() -> dict[str, float]:
    """Empty without the C++ extension, which does the measuring."""
    if not extension.instruction_sets():
        return {}
    return {
        "fp32_gflops": extension.peak_gflops(torch.float32),
        "bf16_gflops": extension.peak_gflops(torch.bfloat16),
        "read_gb_per_s": extension.read_bandwidth(),
    }
