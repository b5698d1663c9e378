"""`torch.cuda`: what it says of the GPU, and its generators, streams, events and graphs."""

import time
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

import psutil
import torch
import torch.cuda.nccl

from .callers import Function, for_all, for_program, show, stand_in
from .gpu import GPU


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _always(value: Any) -> Function:
    return lambda *args, **kwargs: value


def _synchronize(device: Any = None) -> None:
    GPU.module.synchronize()


class Event:
    """All work runs on one real stream, in the program's order, so there is never anything to wait for."""

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        if self._timed:
            _synchronize()
            self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("elapsed_time needs two recorded events that were made with enable_timing=True")
        return 1000 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        _synchronize()
        return True

    synchronize = _synchronize
    wait = _nothing


class Stream:
    cuda_stream = 0

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.device, self.priority = torch.device("cuda", GPU.index(device)), priority

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> "Stream":
        return self

    priority_range = staticmethod(_always((0, 0)))
    query = Event.query
    synchronize = _synchronize
    wait_event = wait_stream = __exit__ = _nothing


class _Memory:
    """This process's part of the real device's memory."""

    peak = 0  # the most that was found allocated, since the last reset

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
        self.peak = max(self.peak, allocated)
        return allocated

    def most_allocated(self, device: Any = None) -> int:
        return max(self.allocated(device), self.peak)

    def reset_peak(self, device: Any = None) -> None:
        self.peak = 0

    def stats(self, device: Any = None) -> dict[str, int]:
        values = {"current": self.allocated(device), "peak": self.peak}
        kinds = "active", "allocated", "requested", "reserved"
        return defaultdict(int, {f"{kind}_bytes.all.{key}": values[key] for kind in kinds for key in values})


def _name(device: Any = None) -> str:
    return f"{GPU.real.type} (redirected from CUDA)"


class _OnDevice:
    def __init__(self, device: Any) -> None:
        self.idx = GPU.index(device)

    def __enter__(self) -> None:
        self.before = GPU.current
        GPU.select(self.idx)

    def __exit__(self, *error: Any) -> None:
        GPU.select(self.before)


class _OnDeviceOf(_OnDevice):
    def __init__(self, x: torch.Tensor) -> None:
        super().__init__(x.device)


def _refuse_graph(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"CUDA graph capture cannot be redirected to {GPU.real}. Turn on the program's eager mode, which is usually "
        "an option such as enforce_eager=True or --disable-cuda-graph."
    )


class _Graph:
    __init__ = _refuse_graph


def patch() -> None:
    memory, stream = _Memory(), Stream()
    on_cpu = GPU.real.type == "cpu"
    rng = torch.random if on_cpu else GPU.module
    manual_seed = torch.default_generator.manual_seed if on_cpu else rng.manual_seed

    def properties(device: Any = None) -> SimpleNamespace:
        major, minor = GPU.capability
        return SimpleNamespace(
            name=_name(), major=major, minor=minor, total_memory=memory.free_and_total(device)[1], warp_size=32,
            multi_processor_count=torch.get_num_threads(), max_threads_per_multi_processor=2048, is_integrated=0,
        )  # fmt: skip

    # PyTorch calls these too, with or without CUDA, and acts on the answer.
    for_the_program: dict[str, Function] = {
        "is_available is_initialized is_bf16_supported": _always(True),
        "current_accelerator": _always(torch.device("cuda")),
        "device_count": GPU.count,
        "get_device_properties": properties,
        "get_arch_list": lambda: ["sm_{}{}".format(*GPU.capability)],
        "manual_seed manual_seed_all": lambda seed: _nothing(manual_seed(int(seed))),
        "seed seed_all": lambda: _nothing(torch.seed()),
        "memory_allocated memory_reserved memory_cached": memory.allocated,
        "max_memory_allocated max_memory_reserved max_memory_cached": memory.most_allocated,
        "memory_stats": memory.stats,
        "current_stream default_stream": _always(stream),
        "empty_cache": getattr(GPU.module, "empty_cache", _nothing),
    }
    for_everyone: dict[str, Function] = {
        "current_device current_device_index current_device_idx": lambda: GPU.current,
        "set_device set_device_index set_device_idx": GPU.select,
        "get_device_name": _name,
        "get_device_capability": lambda device=None: GPU.capability,
        "mem_get_info get_memory_info": memory.free_and_total,
        "memory_summary": lambda device=None, abbreviated=False: f"{memory.allocated(device):,} bytes are in use",
        "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached": memory.reset_peak,
        "get_rng_state": lambda device=None: rng.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: rng.set_rng_state(new_state),
        "get_rng_state_all": lambda: [rng.get_rng_state() for _ in range(GPU.count())],
        "set_rng_state_all": lambda new_states: rng.set_rng_state(list(new_states)[GPU.current]),
        "initial_seed": torch.initial_seed,
        "synchronize": _synchronize,
        "stream": lambda stream: nullcontext(),
        "is_current_stream_capturing can_device_access_peer": _always(False),
        "make_graphed_callables graph_pool_handle": _refuse_graph,
        "cudart": _always(SimpleNamespace(cudaProfilerStart=_always(0), cudaProfilerStop=_always(0))),
        # These manage or annotate the GPU, and change no result.
        "init ipc_collect set_stream set_per_process_memory_fraction set_sync_debug_mode": _nothing,
        "reset_accumulated_memory_stats range_push range_pop range_start range_end mark start stop": _nothing,
    }
    owners = torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.nvtx, torch.cuda.profiler
    for replace, table in (for_program, for_the_program), (for_all, for_everyone):
        for names, function in table.items():
            for name in names.split():
                for owner in owners:
                    replace(owner, name, function)
                for_program(torch.accelerator, name, function)

    classes = {"Event": Event, "Stream": Stream, "CUDAGraph": _Graph, "graph": _Graph}
    classes |= {"device": _OnDevice, "device_index": _OnDevice, "device_of": _OnDeviceOf}
    for owner in torch.cuda, torch.cuda.streams, torch.cuda.graphs, torch.accelerator:
        show(owner, dict(classes))
    show(torch, {"Stream": Stream, "Event": stand_in(Event, lambda device=None, **options: Event(**options))})
    if on_cpu:
        show(torch.cuda, {"default_generators": defaultdict(_always(torch.default_generator))})
    show(torch.version, {"cuda": "12.8"})
    for_program(torch.backends.cuda, "is_built", _always(True))
    for_program(torch.backends.cudnn, "is_available", _always(True))
    for_program(torch.backends.cudnn, "version", _always(91000))
    for_program(torch.cuda.nccl, "version", _always((2, 27, 3)))
