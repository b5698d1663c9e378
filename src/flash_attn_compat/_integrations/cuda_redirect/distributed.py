"""The real device's collectives in the place of NCCL."""

from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .callers import Function, for_program, program_asks, wrap
from .gpu import GPU, converting
from .private import finished_work, is_coalescing

_BACKENDS = {"npu": "hccl", "xpu": "xccl"}  # and gloo for the rest
_SENT_AS = {torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.uint8, torch.int16: torch.float16}
_asked_for: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # the backend that the program named for each group


class ProcessGroupNCCL:
    """No group is an instance of this. Programs name it in annotations, and to make its options."""

    class Options:
        """They tune NCCL's streams and thread blocks, and change no result."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self.config = is_high_priority_stream, SimpleNamespace()


def patch() -> None:
    if not dist.is_available():
        return
    backend, group_backend = (converting(_backend, "backend", position) for position in (0, 2))
    bound = converting(GPU.bound, "device_id")
    options = converting(lambda given: None if isinstance(given, ProcessGroupNCCL.Options) else given, "pg_options")
    for owner in dist, dist.distributed_c10d:
        wrap(owner, "init_process_group", lambda real: _noting_backend(backend(bound(options(real))), 0))
        wrap(owner, "new_group", lambda real: _noting_backend(group_backend(bound(options(real))), 2))
        wrap(owner, "get_backend", _as_asked)
        wrap(owner, "barrier", converting(GPU.indices, "device_ids", 2))
        for_program(owner, "is_nccl_available", lambda: True)
    if not hasattr(dist, "ProcessGroupNCCL"):
        vars(dist)["ProcessGroupNCCL"] = ProcessGroupNCCL
    for name in "broadcast_object_list", "send_object_list", "recv_object_list":
        wrap(dist, name, converting(GPU.place, "device", 3))
    if GPU.real.type not in _BACKENDS:
        wrap(dist, "all_reduce", _averaging)
        wrap(dist, "batch_isend_irecv", _with_own_rank)
        for name in "all_gather_into_tensor", "all_gather_single", "_all_gather_base":
            wrap(dist, name, lambda real: _in_any_dtype(_flattening(real)))
        for name in "broadcast", "all_to_all_single":
            wrap(dist, name, _in_any_dtype)
        wrap(dist, "all_gather", lambda real: _in_any_dtype(_in_any_sizes(real)))
        wrap(dist, "all_to_all", lambda real: _in_any_dtype(_all_to_all))
        for name in "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single", "_reduce_scatter_base":
            for_program(dist, name, _reduce_scatter)


def _backend(name: Any) -> Any:
    """From "nccl", or from a list such as "cpu:gloo,cuda:nccl"."""
    if not isinstance(name, str) or "nccl" not in name.lower():
        return name
    return f"cpu:gloo,{GPU.real.type}:{own}" if (own := _BACKENDS.get(GPU.real.type)) else "gloo"


def _noting_backend(real: Function, position: int) -> Function:
    def create(*args: Any, **kwargs: Any) -> Any:
        name = args[position] if position < len(args) else kwargs.get("backend")
        result = real(*args, **kwargs)
        group = dist.group.WORLD if result is None else result
        if name and isinstance(group, dist.ProcessGroup):  # a rank outside the group gets a number
            _asked_for[group] = name.lower()
        return result

    return create


def _as_asked(real: Function) -> Function:
    """A program that finds gloo beside CUDA tensors refuses to go on, or takes a path that it never takes on a GPU."""

    def get_backend(group: Any = None) -> Any:
        backend, world = real(group), dist.group.WORLD
        asked = _asked_for.get(group or world, _asked_for.get(world, "nccl"))
        return asked if "nccl" in asked and program_asks() else backend

    return get_backend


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


def _in_any_dtype(real: Function) -> Function:
    """A collective that only moves data can send a dtype that gloo lacks, such as fp8, as another of the same size."""

    def known(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [known(item) for item in x]
        return x.view(_SENT_AS[x.dtype]) if isinstance(x, Tensor) and x.dtype in _SENT_AS else x

    return lambda *args, **kwargs: real(*map(known, args), **{name: known(x) for name, x in kwargs.items()})


def _in_any_sizes(real: Function) -> Function:
    """NCCL gathers tensors of different sizes, as when a sequence does not divide evenly among the ranks."""

    def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        if all(x.shape == tensor.shape for x in tensor_list):
            return real(tensor_list, tensor, group=group, async_op=async_op)
        return _all_to_all(tensor_list, [tensor] * len(tensor_list), group, async_op)

    return all_gather


def _all_to_all(
    output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], group: Any = None, async_op: bool = False
) -> Any:
    """Gloo's own needs tensors of one shape, and older releases have none."""
    if dist.get_rank(group) < 0:  # not a member
        return None
    sizes = [x.numel() for x in output_tensor_list]
    sent = torch.cat([x.detach().flatten() for x in input_tensor_list])
    received = output_tensor_list[0].new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [x.numel() for x in input_tensor_list], group)
    for output, part in zip(output_tensor_list, received.split(sizes), strict=True):
        output.detach().copy_(part.view(output.shape))
    return finished_work(output_tensor_list) if async_op else None


def _reduce_scatter(
    output: Tensor, input: Any = None, op: Any = None, group: Any = None, async_op: bool = False, input_list: Any = None
) -> Any:
    """Gloo's own compares shapes too, and gives no future."""
    parts = [input] if isinstance(input, Tensor) else input or input_list
    whole = torch.cat([part.detach().flatten() for part in parts])
    op, ranks = dist.ReduceOp.SUM if op is None else op, dist.get_world_size(group)
    if is_coalescing(group):  # an all-reduce would only be queued, and `whole` would be read too early
        return dist.distributed_c10d.reduce_scatter_tensor(output.view(-1), whole, op, group, async_op)
    dist.all_reduce(whole, op, group)
    shares = whole.view(ranks, output.numel()) if len(parts) == 1 else whole.split([part.numel() for part in parts])
    output.detach().copy_(shares[dist.get_rank(group)].view(output.shape))
    return finished_work([output]) if async_op else None
