"""The real device's collectives in the place of NCCL."""

from typing import Any

import torch
import torch.distributed as dist

from ..after_import import after_import
from .callers import Function, for_program, wrap
from .gpu import GPU, converting

_BACKENDS = {"npu": "hccl", "xpu": "xccl"}  # and gloo for the rest


def patch() -> None:
    if not dist.is_available():
        return
    backend, bound = converting(_backend, "backend", 0), converting(_bound_device, "device_id")
    for owner in dist, dist.distributed_c10d:
        wrap(owner, "init_process_group", lambda real: backend(bound(real)))
        wrap(owner, "new_group", lambda real: converting(_backend, "backend", 2)(bound(real)))
        wrap(owner, "barrier", converting(_indices, "device_ids", 2))
        for_program(owner, "is_nccl_available", lambda: True)
    for name in "broadcast_object_list", "send_object_list", "recv_object_list":
        wrap(dist, name, converting(GPU.place, "device", 3))
    for wrapper in converting(_indices, "device_ids", 2), converting(_bound_device, "output_device", 3):
        wrap(torch.nn.parallel.DistributedDataParallel, "__init__", wrapper)
    after_import("torch.distributed.device_mesh", _patch_meshes)
    after_import("torch.distributed.fsdp", _patch_fsdp)


def _backend(name: Any) -> Any:
    """From "nccl", or from a list such as "cpu:gloo,cuda:nccl"."""
    if not isinstance(name, str) or "nccl" not in name.lower():
        return name
    return f"cpu:gloo,{GPU.real.type}:{own}" if (own := _BACKENDS.get(GPU.real.type)) else "gloo"


def _bound_device(device: Any) -> Any:
    return GPU.place(device) if GPU.indexed else None


def _indices(devices: Any) -> Any:
    return [GPU.index(device) for device in devices] if devices and GPU.indexed else None


def _patch_meshes(device_mesh: Any) -> None:
    wrap(device_mesh, "init_device_mesh", converting(GPU.kind, "device_type", 0))
    wrap(device_mesh.DeviceMesh, "__init__", converting(GPU.kind, "device_type", 1))


def _patch_fsdp(fsdp: Any) -> None:
    def on_the_real_device(real: Function) -> Function:
        return lambda *args, device_id="cuda", **kwargs: real(*args, device_id=GPU.place(device_id or 0), **kwargs)

    wrap(fsdp.FullyShardedDataParallel, "__init__", on_the_real_device)
