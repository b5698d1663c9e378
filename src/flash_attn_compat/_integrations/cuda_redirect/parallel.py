"""DataParallel, DDP, FSDP and device meshes. On a GPU, each of the wrappers moves its inputs to the device."""

from typing import Any

import torch
from torch import nn

from .callers import Function, for_all, nothing, on_import, program_asks, wrap
from .gpu import GPU, converting
from .host import on_host


def patch() -> None:
    wrap(nn.DataParallel, "__init__", _on_one_device)
    wrap(nn.parallel.DistributedDataParallel, "__init__", _distributed)
    if GPU.real.type == "cpu":  # this refuses what batch_norm.py provides
        for_all(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", nothing)
    on_import("torch.distributed.device_mesh", _patch_meshes)
    on_import("torch.distributed.fsdp", _patch_fsdp)
    # FSDP refuses to broadcast a module that is on the CPU, which gloo can do.
    check = "_check_module_states_for_sync_module_states"
    on_import("torch.distributed.fsdp._init_utils", lambda module: for_all(module, check, nothing))


def _take_inputs_from_the_host(module: nn.Module) -> None:
    if GPU.is_split:
        module.register_forward_pre_hook(_move_inputs, with_kwargs=True)


def _move_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.cuda(), (args, kwargs))


def _on_one_device(real: Function) -> Function:
    def init(self: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        real(self, module.cuda() if GPU.is_split else module, *args, **kwargs)
        _take_inputs_from_the_host(self)

    return init


def _distributed(real: Function) -> Function:
    def init(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        real(self, module, GPU.indices(device_ids), GPU.bound(output_device), *args, **kwargs)
        if device_ids:
            _take_inputs_from_the_host(self)

    return init


def _patch_meshes(device_mesh: Any) -> None:
    wrap(device_mesh, "init_device_mesh", converting(GPU.kind, "device_type", 0))
    wrap(device_mesh.DeviceMesh, "__init__", converting(GPU.kind, "device_type", 1))
    real = vars(device_mesh.DeviceMesh).get("device_type")  # a property in later releases

    def read(mesh: Any) -> Any:
        """A program moves its tensors there, and "cpu" would mean the host."""
        kind = real.fget(mesh) if real else vars(mesh)["device_type"]
        return "cuda" if kind == GPU.real.type and not torch.compiler.is_compiling() and program_asks() else kind

    device_mesh.DeviceMesh.device_type = property(read, lambda mesh, kind: vars(mesh).update(device_type=kind))


def _patch_fsdp(fsdp: Any) -> None:
    def first_version(real: Function) -> Function:
        def init(self: nn.Module, *args: Any, device_id: Any = None, **kwargs: Any) -> None:
            real(self, *args, device_id=GPU.place(device_id or 0), **kwargs)
            _take_inputs_from_the_host(self)

        return init

    def second_version(real: Function) -> Function:
        def fully_shard(module: Any, **options: Any) -> Any:
            for each in module if isinstance(module, list) else [module]:
                for x in filter(on_host, (*each.parameters(), *each.buffers())):
                    x.data = x.data.cuda()
                _take_inputs_from_the_host(each)
            return real(module, **options)

        return fully_shard

    if GPU.real.type == "cpu" and not hasattr(torch.cpu.Stream, "synchronize"):  # FSDP calls it when it offloads
        torch.cpu.Stream.synchronize = nothing  # type: ignore[attr-defined]
    wrap(fsdp.FullyShardedDataParallel, "__init__", first_version)
    wrap(fsdp, "fully_shard", second_version)
