"""DataParallel, DDP, FSDP and device meshes. On a GPU, each of the wrappers moves its inputs to the device."""

import os
import sys
from typing import Any

import torch
from torch import Tensor, nn

from .callers import Function, always, attempt, for_all, nothing, on_import, program_asks, wrap
from .gpu import GPU, converting, names_cuda
from .marks import place_of


def patch() -> None:
    attempt(_serve_data_parallel)
    wrap(nn.parallel.DistributedDataParallel, "__init__", _distributed)
    if GPU.real.type == "cpu":  # this refuses what batch_norm.py provides
        for_all(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", nothing)
    on_import("torch.distributed.device_mesh", _patch_meshes)
    on_import("torch.distributed.fsdp", _patch_fsdp)
    # FSDP refuses to broadcast a module that is on the CPU, which gloo can do.
    check = "_check_module_states_for_sync_module_states"
    on_import("torch.distributed.fsdp._init_utils", lambda module: for_all(module, check, nothing))


def _take_inputs(module: nn.Module, place: Any) -> None:
    def move(module: nn.Module, *inputs: Any) -> Any:
        return torch.utils._pytree.tree_map_only(Tensor, lambda x: x.to(place), inputs)

    if GPU.is_split:
        module.register_forward_pre_hook(move, with_kwargs=True)


def _serve_data_parallel() -> None:
    """It splits the batch as on GPUs, since the shapes of its results and its batch statistics depend on that."""
    modules = {name: sys.modules[f"torch.nn.parallel.{name}"] for name in ("data_parallel", "replicate", "_functions")}
    for_all(modules["data_parallel"], "_get_available_device_type", always("cuda"))
    for_all(modules["data_parallel"], "_get_all_device_indices", lambda: list(range(GPU.count())))
    for_all(modules["data_parallel"], "_check_balance", nothing)
    for name in "data_parallel", "replicate", "parallel_apply":
        for_all(sys.modules[f"torch.nn.parallel.{name}"], "_get_device_index", lambda x, *_, **__: GPU.index(x))
    functions = modules["_functions"]
    functions.Scatter.apply = lambda devices, sizes, dim, x: _scatter(x, devices, sizes, dim)
    functions.Gather.apply = lambda device, dim, *parts: torch.cat([torch.atleast_1d(x).to(device) for x in parts], dim)
    functions.Broadcast.apply = lambda devices, *tensors: [x.to(i).view_as(x) for i in devices for x in tensors]
    for_all(nn.parallel.comm, "broadcast_coalesced", _broadcast_detached)


def _scatter(x: Tensor, devices: Any, sizes: Any, dim: int) -> tuple[Tensor, ...]:
    parts = x.split(list(sizes), dim) if sizes else x.chunk(len(devices), dim)
    return tuple(part.to(device) for part, device in zip(parts, devices, strict=False))


def _broadcast_detached(tensors: Any, devices: Any, buffer_size: int = 0) -> list[list[Tensor]]:
    return [[x.detach().to(device) for x in tensors] for device in devices]


def _distributed(real: Function) -> Function:
    def init(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        real(self, module, GPU.indices(device_ids), GPU.bound(output_device), *args, **kwargs)
        if device_ids:
            _take_inputs(self, GPU.place(device_ids[0]))

    return init


def _kind_of_mesh(device_type: Any) -> Any:
    """A mesh of GPUs selects the rank's, unless the program has begun to use one."""
    if names_cuda(device_type) and not GPU.is_started:
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        GPU.select(int(os.environ.get("LOCAL_RANK", rank % GPU.count())))
    return GPU.kind(device_type)


def _patch_meshes(device_mesh: Any) -> None:
    wrap(device_mesh, "init_device_mesh", converting(_kind_of_mesh, "device_type", 0))
    wrap(device_mesh.DeviceMesh, "__init__", converting(_kind_of_mesh, "device_type", 1))
    real = vars(device_mesh.DeviceMesh).get("device_type")  # a property in later releases

    def read(mesh: Any) -> Any:
        """A program moves its tensors there, and "cpu" would mean the host."""
        kind = real.fget(mesh) if real else vars(mesh)["device_type"]
        return "cuda" if kind == GPU.real.type and not torch.compiler.is_compiling() and program_asks() else kind

    device_mesh.DeviceMesh.device_type = property(read, lambda mesh, kind: vars(mesh).update(device_type=kind))


def _patch_fsdp(fsdp: Any) -> None:
    def first_version(real: Function) -> Function:
        def init(self: nn.Module, *args: Any, device_id: Any = None, **kwargs: Any) -> None:
            real(self, *args, device_id=(place := GPU.place(device_id or "cuda")), **kwargs)
            _take_inputs(self, place)

        return init

    def second_version(real: Function) -> Function:
        def fully_shard(module: Any, **options: Any) -> Any:
            for each in module if isinstance(module, list) else [module]:
                for x in *each.parameters(), *each.buffers():
                    if place_of(x) is not GPU.real:
                        x.data = x.data.to(GPU.real)
                _take_inputs(each, GPU.real)
            return real(module, **options)

        return fully_shard

    if GPU.real.type == "cpu" and not hasattr(torch.cpu.Stream, "synchronize"):  # FSDP calls it when it offloads
        torch.cpu.Stream.synchronize = nothing  # type: ignore[attr-defined]
    wrap(fsdp.FullyShardedDataParallel, "__init__", first_version)
    wrap(fsdp, "fully_shard", second_version)
