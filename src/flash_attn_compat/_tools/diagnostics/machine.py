"""What this machine has: its software, its devices, and the state of each backend."""

import os
import platform
from collections.abc import Iterable
from importlib import metadata
from typing import Any

import torch

from ..._backends import cpu
from ..._core.attention.op import ATTENTION
from ..._core.delta_rule.op import DELTA_RULE
from ..._core.dispatch.backend import Backend
from ..._integrations.devices import devices

_PACKAGES = (
    "flash-attn-compat", "flash-attn", "flash-attn-3", "flash-attn-4", "tilelang", "fla-core", "torch-npu", "triton",
    "transformers",
)  # fmt: skip


def describe() -> dict[str, Any]:
    """Plain data, for a bug report. This imports each vendor's package, to see whether it loads."""
    present = devices()
    toolkits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    versions = {**{name: _version(name) for name in _PACKAGES}, "torch": str(torch.__version__), **toolkits}
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "versions": {name: version for name, version in versions.items() if version},
        "environment": {name: os.environ[name] for name in sorted(os.environ) if name.startswith("FLASH_ATTN_COMPAT")},
        "devices": {str(device): _device_name(device) for device in present},
        "backends": {op.title: _states(op.backends, present) for op in (ATTENTION, DELTA_RULE)},
    }


def _version(package: str) -> str | None:
    """None also for the flash-attn that our import alias claims to be."""
    found = (d for d in metadata.distributions(name=package) if not hasattr(d, "is_flash_attn_compat_alias"))
    return next((distribution.version for distribution in found), None)


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        parts = [platform.machine(), f"threads: {torch.get_num_threads()}"]
        if choices := cpu.instruction_sets():
            parts.append("thread pool: " + ("PyTorch's" if cpu.shares_thread_pool() else "our own"))
            parts.append(f"instruction set: {cpu.instruction_set()} (of {', '.join(choices)})")
        return ", ".join(parts)
    if device.type == "mps":
        return "Apple GPU"
    name: str = getattr(torch, device.type).get_device_name(device.index)
    if device.type == "cuda" and not torch.version.hip:
        return "{}, sm_{}{}".format(name, *torch.cuda.get_device_capability(device))
    return name


def _states(family: Iterable[Backend[Any]], present: list[torch.device]) -> dict[str, dict[str, Any]]:
    return {
        backend.name: {
            "devices": [str(device) for device in present if backend.serves(device.type)],
            "runs_on": backend.devices,
            "unavailable": backend.unavailable(),
            "details": backend.details(),
            "verified": backend.verified,
        }
        for backend in family
    }
