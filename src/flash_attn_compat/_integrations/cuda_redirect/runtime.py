"""`torch.cuda`: the table of its names, and what stands in for each."""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import torch
import torch.cuda.nccl

from .callers import Function, always, for_all, for_program, nothing, show, stand_in
from .gpu import GPU, OnDevice
from .memory import Memory
from .streams import Event, Stream, synchronize

_CUDART = ("cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister")  # each returns success
# These initialise CUDA.
_STARTS = """
    init current_device current_device_index current_stream default_stream get_device_capability get_device_name
    get_device_properties is_bf16_supported mem_get_info synchronize
"""


def _starting(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        GPU.start()
        return function(*args, **kwargs)

    return call


def _name(device: Any = None) -> str:
    return f"{GPU.real.type} (redirected from CUDA)"


class _OnDeviceOf(OnDevice):
    def __init__(self, x: torch.Tensor) -> None:
        super().__init__(x.device)


class _MemoryPool:
    id = 0, 1
    __init__ = nothing


def patch() -> None:
    memory, stream = Memory(), cache(Stream)

    def properties(device: Any = None) -> SimpleNamespace:
        major, minor = GPU.capability
        return SimpleNamespace(
            name=_name(), major=major, minor=minor, total_memory=memory.free_and_total(device)[1], warp_size=32,
            multi_processor_count=torch.get_num_threads(), max_threads_per_multi_processor=2048, is_integrated=0,
            # Triton kernels choose their tiles by these, which are an A100's.
            L2_cache_size=40 * 2**20, regs_per_multiprocessor=2**16, shared_memory_per_block=48 * 2**10,
            shared_memory_per_block_optin=163 * 2**10, shared_memory_per_multiprocessor=164 * 2**10,
            uuid=UUID(int=GPU.index(device)), gcnArchName=_name(), is_multi_gpu_board=0,
            max_threads_per_block=1024, pci_bus_id=GPU.index(device), pci_device_id=0, pci_domain_id=0,
        )  # fmt: skip

    # PyTorch calls these too, with or without CUDA, and acts on the answer.
    for_the_program: dict[str, Function] = {
        "is_available is_bf16_supported": always(True),
        "is_initialized": lambda: GPU.is_started,
        "current_accelerator": always(torch.device("cuda")),
        "device_count": GPU.count,
        "get_device_properties": properties,
        "get_arch_list": lambda: ["sm_{}{}".format(*GPU.capability)],
        "memory_allocated memory_reserved memory_cached device_memory_used": memory.allocated,
        "max_memory_allocated max_memory_reserved max_memory_cached": memory.most_allocated,
        "memory_stats": memory.stats,
        "memory_stats_as_nested_dict": memory.nested_stats,
        "current_stream default_stream": lambda device=None: stream(GPU.index(device)),
        "empty_cache": getattr(GPU.module, "empty_cache", nothing),
    }
    for_everyone: dict[str, Function] = {
        "current_device current_device_index current_device_idx": lambda: GPU.current,
        "set_device set_device_index set_device_idx": GPU.select,
        "get_device_name": _name,
        "get_device_capability": lambda device=None: GPU.capability,
        "mem_get_info get_memory_info": memory.free_and_total,
        "memory_summary": lambda device=None, abbreviated=False: f"{memory.allocated(device):,} bytes are in use",
        "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached": memory.reset_peak,
        "synchronize": synchronize,
        "stream": lambda stream: OnDevice(stream and stream.device),
        "set_stream": lambda stream: nothing(stream and GPU.enter(stream.device_index)),
        "use_mem_pool": lambda *args, **kwargs: nullcontext(),
        "is_current_stream_capturing": lambda: GPU.capture is not None,
        "can_device_access_peer": always(False),
        "make_graphed_callables": lambda callables, *args, **kwargs: callables,
        "get_allocator_backend": always("native"),
        "get_per_process_memory_fraction": always(1.0),
        # Programs log these readings from the driver.
        "utilization memory_usage power_draw temperature clock_rate": always(0),
        "current_blas_handle current_solver_handle get_sync_debug_mode": always(0),
        "check_error": nothing,
        "cudart": always(SimpleNamespace(**dict.fromkeys(_CUDART, always(0)))),
        # These manage or annotate the GPU, and change no result.
        "init": nothing,
        "ipc_collect set_per_process_memory_fraction set_sync_debug_mode": nothing,
        "reset_accumulated_memory_stats range_push range_pop range_start range_end mark start stop": nothing,
    }
    owners = torch.cuda, torch.cuda.memory, torch.cuda.graphs, torch.cuda.nvtx, torch.cuda.profiler
    for replace, table in (for_program, for_the_program), (for_all, for_everyone):
        for names, function in table.items():
            for name in names.split():
                pretended = _starting(function) if name in _STARTS.split() else function
                for owner in owners:
                    replace(owner, name, pretended)
                for_program(torch.accelerator, name, pretended)

    classes = {"Event": Event, "Stream": Stream, "device_of": _OnDeviceOf}
    classes |= {"device": OnDevice, "device_index": OnDevice, "MemPool": _MemoryPool}
    classes["ExternalStream"] = stand_in(Stream, lambda stream_ptr, device=None, **options: Stream(device))
    for owner in torch.cuda, torch.cuda.memory, torch.cuda.streams, torch.accelerator:
        show(owner, dict(classes))
    show(torch, {"Stream": Stream, "Event": stand_in(Event, lambda device=None, **options: Event(**options))})
    device_module = torch.get_device_module
    for_program(torch, "get_device_module", lambda device=None: device_module("cuda" if device is None else device))
    show(torch.version, {"cuda": "12.8"})
    for name in "is_built", "is_flash_attention_available":
        for_program(torch.backends.cuda, name, always(True))
    for_program(torch.backends.cudnn, "is_available", always(True))
    for_program(torch.backends.cudnn, "version", always(91000))
    for_program(torch.cuda.nccl, "version", always((2, 27, 3)))
