"""Runs each operator through the real torch_npu, then writes the values that its stub kernel left out."""

import ctypes

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.vendors.npu.simulation import kernels
from tests.vendors.npu.simulation.machine import MACHINE


def memory(x):
    """A device tensor's memory as a CPU tensor."""
    storage = x.untyped_storage()
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    octets = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)
    return torch.empty(0, dtype=x.dtype).set_(octets.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def on_device(x):
    device = getattr(x, "device", x)
    return isinstance(device, torch.device) and device.type == "npu"


def on_host(x):
    return x if not on_device(x) else memory(x) if torch.is_tensor(x) else torch.device("cpu")


class Shadow(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.last_kernel = ctypes.c_char_p.in_dll(ctypes.CDLL("libopapi.so"), "last_kernel")
        runtime = ctypes.CDLL("libascendcl.so")
        self.waits, self.stream_waits, self.switch, self.hccl_switch = (
            ctypes.c_int.in_dll(runtime, name)
            for name in ("waits", "stream_waits", "deterministic", "hccl_deterministic")
        )
        self.fused = []  # (operator, args, kwargs, results) of the simulated operators
        self.kernels = []  # what torch_npu chose for each
        self.deterministic = []  # and how it had set CANN's switch

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        ours = func.namespace == "flash_attn_compat"
        key = DispatchKey.CompositeExplicitAutograd if ours else DispatchKey.CompositeImplicitAutograd
        if func.namespace != "npu" and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key):
            with self:
                return func._op_dk(key, *args, **kwargs)
        if func.is_view or not any(map(on_device, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        host_args, host_kwargs = tree_map(on_host, (args, kwargs))
        if func.overloadpacket.__name__ == "_npu_dtype_cast":  # what `to` becomes in 2.9
            results, values = func(*args), host_args[0].to(args[1], copy=True)
        elif func.namespace == "npu":
            results = func(*args, **kwargs)
            self.fused.append((func, args, kwargs, results))
            self.kernels.append(self.last_kernel.value.decode())
            self.deterministic.append(self.switch.value)
            if func.overloadpacket.__name__ in ("npu_fusion_attention", "npu_fusion_attention_v2"):
                MACHINE.seed, MACHINE.offset = results[4:6]  # as the real generator drew them
            values = kernels.call(func, host_args, host_kwargs)
        elif func._schema.is_mutable:
            # The real operator goes first, and may scribble over what it is to change.
            before = host_args[0].clone()
            results = func(*args, **kwargs)
            host_args[0].copy_(before)
            func(*host_args, **host_kwargs)
            return results
        else:
            results, values = func(*args, **kwargs), func(*host_args, **host_kwargs)
        if not any(map(on_device, tree_leaves(results))):
            return values
        for result, value in zip(tree_leaves(results), tree_leaves(values), strict=True):
            if torch.is_tensor(result) and torch.is_tensor(value):
                assert (result.shape, result.dtype) == (value.shape, value.dtype), f"{func} is simulated wrongly"
                on_host(result).copy_(value)
        return results
