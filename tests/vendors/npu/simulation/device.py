"""An "npu" device in Python: each of its tensors wraps one on the CPU. Registering it changes the whole process."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import kernels
from .machine import MACHINE, require

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")
# Their result, or its shape, must be read on the host.
_HOST_READS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.masked_select, aten.equal}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        require(data.dtype != torch.float64, "the device has no float64")
        MACHINE.largest = max(MACHINE.largest, data.untyped_storage().nbytes())
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=data.dtype, device="npu:0"
        )
        tensor.memory = data
        return tensor

    def __repr__(self):
        return f"npu {self.memory!r}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func.namespace == "flash_attn_compat":
            return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        _check(func, args, kwargs)
        to_host = "device" in kwargs and kwargs["device"] is not None and kwargs["device"].type == "cpu"
        MACHINE.host_reads += to_host or (func is aten.copy_.default and not isinstance(args[0], cls))
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        inner_args, inner_kwargs = tree_map_only(cls, lambda x: x.memory, (args, kwargs))
        if func.namespace == "npu":
            results = kernels.call(func, inner_args, inner_kwargs)
        else:
            results = func(*inner_args, **inner_kwargs)
        if "empty" in func.__name__:
            _spoil(results)
        if func._schema.returns and (alias := func._schema.returns[0].alias_info) and alias.is_write:
            return kwargs.get("out", args[0])
        return results if to_host else tree_map_only(torch.Tensor, cls, results)


def _check(func, args, kwargs):
    packet = func.overloadpacket
    MACHINE.host_reads += packet in _HOST_READS or func is aten.repeat_interleave.Tensor
    if packet in _INDEXING:
        MACHINE.host_reads += any(isinstance(x, NpuTensor) and x.dtype == torch.bool for x in args[1])
        require(args[0].dtype != torch.float8_e4m3fn, "fp8 cannot be indexed")
        args = (args[0], *args[2:])  # indices may be on the host
    on_host = [x for x in tree_leaves((args, kwargs)) if type(x) is torch.Tensor and x.dim()]
    require(packet is aten.copy_ or not on_host, f"{func} got tensors on both the device and the host")


def _spoil(x):
    return x.fill_(torch.nan if x.is_floating_point() else 1 if x.dtype == torch.bool else 113)


def _factory(func):
    def make(*args, **kwargs):
        made = func(*args, **kwargs | {"device": "cpu"})
        return NpuTensor(_spoil(made) if "empty" in func.__name__ else made)

    return make


def _upload(source, target, non_blocking=False):
    target.memory.copy_(source)
    return target


def register():
    _setup_privateuseone_for_python_backend(rename="npu")
    factories = aten.empty.memory_format, aten.empty_strided.default, aten.eye.default
    for func in *factories, aten.arange.default, aten.arange.start, aten.arange.start_step:
        _LIBRARY.impl(func, _factory(func), "PrivateUse1")
    _LIBRARY.impl("_copy_from", _upload, "PrivateUse1")
