"""The answers to `torch.cuda`'s questions about memory."""

import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from .gpu import GPU


def _system_peak() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # where `ru_maxrss` counts the parent's peak too, and that cannot be reset
        return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Memory:
    """This process's part of the real device's memory."""

    peak = 0  # the most that was allocated since the last reset
    system_peak = 0  # the operating system's figure at that reset

    def free_and_total(self, device: Any = None) -> tuple[int, int]:
        if GPU.real.type in ("npu", "xpu"):
            free, total = GPU.module.mem_get_info(GPU.place(GPU.index(device)))
        else:  # MPS shares the host's memory
            host = psutil.virtual_memory()
            free, total = host.available, host.total
        sharers = 1 if GPU.indexed else GPU.count()
        return free // sharers, total // sharers

    def allocated(self, device: Any = None) -> int:
        if GPU.real.type in ("npu", "xpu"):
            allocated = int(GPU.module.memory_allocated(GPU.place(GPU.index(device))))
        else:
            allocated = psutil.Process().memory_info().rss
            if (system_peak := _system_peak()) > self.system_peak:
                self.peak = max(self.peak, system_peak)
        self.peak = max(self.peak, allocated)
        return allocated

    def most_allocated(self, device: Any = None) -> int:
        return max(self.allocated(device), self.peak)

    def reset_peak(self, device: Any = None) -> None:
        with suppress(OSError):  # only Linux can reset its figure
            Path("/proc/self/clear_refs").write_text("5")
        self.peak, self.system_peak = 0, _system_peak()

    def stats(self, device: Any = None) -> dict[str, int]:
        values = {"current": self.allocated(device), "peak": self.peak}
        kinds = "active", "allocated", "requested", "reserved"
        return defaultdict(int, {f"{kind}_bytes.all.{key}": values[key] for kind in kinds for key in values})

    def nested_stats(self, device: Any = None) -> dict[str, Any]:
        nested: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(int)))
        for name, value in self.stats(device).items():
            kind, pool, key = name.split(".")
            nested[kind][pool][key] = value
        return nested
