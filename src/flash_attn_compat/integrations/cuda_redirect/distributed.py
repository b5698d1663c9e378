"""The real device's collectives in the place of NCCL."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..after_import import after_import
from .callers import Function, for_program, wrap
from .gpu import GPU, converting
from .private import finished_work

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
    if GPU.real.type not in _BACKENDS:
        wrap(dist, "all_reduce", _averaging)
        wrap(dist, "batch_isend_irecv", _with_own_rank)
        for name in "all_gather_into_tensor", "all_gather_single":
            wrap(dist, name, _flattening)
        for name in "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single":
            for_program(dist, name, _reduce_scatter)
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


def _averaging(real: Function) -> Function:
    """Gloo in older releases of PyTorch has no average."""

    def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        if op != dist.ReduceOp.AVG:
            return real(tensor, op=op, group=group, async_op=async_op)
        real(tensor, group=group)
        tensor.detach().div_(dist.get_world_size(group))
        return finished_work([tensor]) if async_op else None

    return all_reduce


def _with_own_rank(real: Function) -> Function:
    """NCCL lets a rank send to itself within a batch, as a ring of one does. Gloo has no connection for that."""

    def batch_isend_irecv(p2p_op_list: list[Any]) -> list[Any]:
        own = [op for op in p2p_op_list if op.peer == dist.get_rank()]
        if not own:
            return real(p2p_op_list)
        sent = [op.tensor.detach().clone() for op in own if op.op is dist.isend]
        received = [op.tensor.detach() for op in own if op.op is not dist.isend]
        if [(x.numel(), x.dtype) for x in sent] != [(x.numel(), x.dtype) for x in received]:
            raise ValueError("p2p_op_list must receive from this rank the sizes and dtypes that it sends to this rank")
        for target, source in zip(received, sent, strict=True):
            target.copy_(source.reshape(target.shape))
        others = [op for op in p2p_op_list if op not in own]
        works = iter(real(others) if others else ())
        return [finished_work([op.tensor]) if op in own else next(works) for op in p2p_op_list]

    return batch_isend_irecv


def _flattening(real: Function) -> Function:
    """NCCL takes its buffers as flat, where gloo compares their shapes."""

    def all_gather(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        return real(output_tensor.view(-1), input_tensor.reshape(-1), group=group, async_op=async_op)

    return all_gather


def _reduce_scatter(
    output: Tensor, input: Any = None, op: Any = None, group: Any = None, async_op: bool = False, input_list: Any = None
) -> Any:
    """Gloo's own compares shapes too, and gives no future."""
    parts = [input] if isinstance(input, Tensor) else input or input_list
    whole = torch.cat([part.detach().flatten() for part in parts])
    dist.all_reduce(whole, dist.ReduceOp.SUM if op is None else op, group)
    output.detach().copy_(whole.view(dist.get_world_size(group), *output.shape)[dist.get_rank(group)])
    return finished_work([output]) if async_op else None


def _patch_meshes(device_mesh: Any) -> None:
    wrap(device_mesh, "init_device_mesh", converting(GPU.kind, "device_type", 0))
    wrap(device_mesh.DeviceMesh, "__init__", converting(GPU.kind, "device_type", 1))


def _patch_fsdp(fsdp: Any) -> None:
    def on_the_real_device(real: Function) -> Function:
        return lambda *args, device_id="cuda", **kwargs: real(*args, device_id=GPU.place(device_id or 0), **kwargs)

    wrap(fsdp.FullyShardedDataParallel, "__init__", on_the_real_device)
