"""Interleaved timing, and peak memory."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

_SHORTEST_SAMPLE = 2e-3  # seconds; a quicker call is repeated within one sample
_MOST_SAMPLES = 200

Call = Callable[[], Any]


class Timing(NamedTuple):
    seconds: float  # the median
    samples: int


def interleave(calls: dict[str, Call], seconds: float, device: str) -> dict[str, Timing]:
    """Times warmed-up calls for about `seconds` each. A slow call gets fewer samples, spread among the others'."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    turns = []
    for name, call in calls.items():
        repeats = 1
        while (elapsed := _time(call, repeats, device)) < min(_SHORTEST_SAMPLE, seconds):
            repeats *= 2
        if elapsed > seconds / 3:  # too expensive to throw away
            samples[name].append(elapsed / repeats)
        count = 1 if elapsed > seconds else max(2, min(int(seconds / elapsed), _MOST_SAMPLES))
        turns += [((turn + 0.5) / count, name, repeats) for turn in range(count)]
    for _, name, repeats in sorted(turns):
        samples[name].append(_time(calls[name], repeats, device) / repeats)
    return {name: Timing(statistics.median(times), len(times)) for name, times in samples.items()}


def added_megabytes(call: Call, device: str) -> float | None:
    """The call's peak memory beyond what it returns. None on a CPU without Linux's counters and glibc."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), call()
        peak = torch.cuda.max_memory_allocated()
    else:
        try:
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the call would reuse freed pages unseen
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return None
        before, result = _resident_peak(), call()
        peak = _resident_peak()
    return max(0, peak - before - sum(x.nbytes for x in tensors_of(result))) / 1e6


def tensors_of(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result)


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _time(call: Call, repeats: int, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if device != "cpu":
        wait()
    return time.perf_counter() - start
