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
_SHIFTS = {aten.__lshift__, aten.__rshift__}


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

    def data_ptr(self):
        return self.memory.data_ptr()

    def untyped_storage(self):
        return self.memory.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func.namespace == "flash_attn_compat":
            return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        _count(func, args, kwargs)
        _check(func, args, kwargs)
        to_host = "device" in kwargs and kwargs["device"] is not None and kwargs["device"].type == "cpu"
        MACHINE.host_reads += to_host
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
        if not (to_host or func.is_view or func is aten._unsafe_view.default):
            MACHINE.allocated += sum(x.nbytes for x in tree_leaves(results) if torch.is_tensor(x))
        return results if to_host else tree_map_only(torch.Tensor, cls, results)


def _count(func, args, kwargs):
    packet = func.overloadpacket
    MACHINE.host_reads += packet in _HOST_READS or func is aten.repeat_interleave.Tensor
    if packet is aten.copy_:
        _count_copy(*args, **kwargs)
    if packet in _INDEXING:
        _count_indexing(func, args[0], args[1])
    if packet in _SHIFTS and args[0].numel() > 8:  # they all run there, but a few constants take no time
        MACHINE.aicpu.append(func)


def _count_copy(target, source, non_blocking=False):
    if not isinstance(target, NpuTensor):
        MACHINE.host_reads += 1
    elif not isinstance(source, NpuTensor) and source.dim():
        MACHINE.blocking_uploads += not (non_blocking and hasattr(source.untyped_storage(), "pinned"))


def _count_indexing(func, x, indices):
    """The rules of aclnnIndex and aclnnIndexPutImpl on the 910B."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    masks = [index for index in given.values() if index.dtype == torch.bool]
    MACHINE.host_reads += any(isinstance(index, NpuTensor) for index in masks)
    MACHINE.blocking_uploads += sum(not isinstance(index, NpuTensor) for index in given.values())
    if masks or len({index.shape for index in given.values()}) > 1 or max(given) - min(given) >= len(given):
        MACHINE.aicpu.append(func)
    if not x.is_contiguous():
        MACHINE.index_copies += x.nbytes
        MACHINE.allocated += x.nbytes


def _check(func, args, kwargs):
    packet = func.overloadpacket
    if packet in _SHIFTS and torch.is_tensor(args[1]):
        require(torch.broadcast_shapes(args[0].shape, args[1].shape) == args[0].shape, "only the shift is broadcast")
    if packet in _INDEXING:
        require(args[0].dtype != torch.float8_e4m3fn, "fp8 cannot be indexed")
        args = (args[0], *args[2:])  # indices may be on the host
    on_host = [x for x in tree_leaves((args, kwargs)) if type(x) is torch.Tensor and x.dim()]
    require(packet is aten.copy_ or not on_host, f"{func} got tensors on both the device and the host")


def _spoil(x):
    return x.fill_(torch.nan if x.is_floating_point() else 1 if x.dtype == torch.bool else 113)


def _factory(func):
    def make(*args, **kwargs):
        made = func(*args, **kwargs | {"device": "cpu"})
        MACHINE.allocated += made.nbytes
        return NpuTensor(_spoil(made) if "empty" in func.__name__ else made)

    return make


def _upload(source, target, non_blocking=False):
    _count_copy(target, source, non_blocking)
    target.memory.copy_(source)
    return target


def _pin(x):
    pinned = x.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def register():
    _setup_privateuseone_for_python_backend(rename="npu")
    torch.npu.is_current_stream_capturing = lambda: MACHINE.capturing
    torch.Tensor.pin_memory = _pin
    factories = aten.empty.memory_format, aten.empty_strided.default, aten.eye.default
    for func in *factories, aten.arange.default, aten.arange.start, aten.arange.start_step:
        _LIBRARY.impl(func, _factory(func), "PrivateUse1")
    _LIBRARY.impl("_copy_from", _upload, "PrivateUse1")
