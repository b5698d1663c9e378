"""Stand-ins for CUDA's streams and events."""

import time
from typing import Any

import torch

from .callers import always, nothing
from .gpu import GPU, OnDevice


def synchronize(device: Any = None) -> None:
    GPU.wait("synchronize()")
    GPU.module.synchronize()


class Event:
    """All work runs on one real stream, in the program's order, so there is never anything to wait for."""

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        if self._timed:
            GPU.module.synchronize()
            self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("elapsed_time needs two recorded events that were made with enable_timing=True")
        return 1000 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        synchronize()
        return True

    synchronize = synchronize
    wait = nothing


class Stream(OnDevice):
    cuda_stream = 0

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        super().__init__(device)
        GPU.start()
        self.device, self.device_index, self.priority = torch.device("cuda", self.idx), self.idx, priority

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> "Stream":  # type: ignore[override]
        super().__enter__()
        return self

    priority_range = staticmethod(always((0, 0)))
    query = Event.query
    synchronize = synchronize
    wait_event = wait_stream = nothing
