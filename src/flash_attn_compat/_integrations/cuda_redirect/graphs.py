"""CUDA graphs. A capture lists the operators that run, and a replay runs them again on the same tensors.

As on CUDA, a capture leaves the tensors that existed before it unchanged, and a replay skips the program's Python.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch as modes

from .callers import Function, always, for_all, nothing, show, wrap
from .gpu import GPU, HOST
from .marks import place_of
from .placement import is_on_cuda
from .private import map_tensors, tensors_in

_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_STATISTICS = ("running_mean", "running_var")  # batch normalisation writes to these, and its schemas do not say so
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_pool_handle = always((0, 1))  # graphs share no memory here, so all pools are alike


def patch() -> None:
    for owner in torch.cuda, torch.cuda.graphs:
        show(owner, {"CUDAGraph": Graph, "graph": Capturing})
        for_all(owner, "graph_pool_handle", _pool_handle)
    for name in "tolist", "numpy", "__repr__":  # these pass the dispatcher by
        wrap(Tensor, name, _reading)


def _reading(real: Function) -> Function:
    def read(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if GPU.capture is not None and is_on_cuda(self) and not _is_only_the_cpus_read():
            GPU.wait(f"{real.__name__}()")
        return real(self, *args, **kwargs)

    return read


class _Capture(modes.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []
        self.allocated: set[int] = set()  # addresses, which stay in use because the steps hold the tensors
        self.random_states: dict[torch.Generator, Tensor] = {}

    def is_active(self) -> bool:
        """False while it handles an operator, and in other threads."""
        return self in modes._get_current_dispatch_mode_stack()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the subclass turns it into operators on plain tensors
        if "c10d" in operator.namespace:
            raise NotImplementedError(
                f"a CUDA graph that holds a collective cannot be redirected to {GPU.real}. Turn on the program's "
                "eager mode, which is usually an option such as enforce_eager=True or --disable-cuda-graph."
            )
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        is_the_hosts = inputs and not any(map(is_on_cuda, inputs))
        if is_the_hosts or operator.namespace == "profiler" or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        if _reads_values(operator, named) and not _is_only_the_cpus_read():
            GPU.refuse_in_capture(f"reading a tensor's values, as {operator} does,")
        if torch.Tag.nondeterministic_seeded in operator.tags and (generator := named.get("generator")):
            self.random_states.setdefault(generator, generator.get_state())

        written = _written_by(operator, named)
        older = [x for x in written if _address(x) not in self.allocated]
        result = _without_writing(older, written, operator, args, kwargs)
        addresses = set(map(_address, inputs))
        new = {place: x for place, x in enumerate(tensors_in(result)) if _address(x) not in addresses}
        self.allocated.update(map(_address, new.values()))
        if operator.namespace == "aten" and operator.overloadpacket.__name__ in _UNINITIALISED:
            # A Triton kernel that would fill it does not run yet, and zero is a valid index.
            self.steps.append(partial(nothing, result.zero_().detach()))
        elif new or written or operator.namespace != "aten":
            # The program may reshape its own tensors in place, and the value of a scalar on the host is built in.
            args, kwargs = map_tensors(lambda x: x.clone() if _is_scalar(x, operator) else x.detach(), (args, kwargs))
            self.steps.append(partial(_repeat, operator, args, kwargs, map_tensors(Tensor.detach, new)))
        return result


def _is_scalar(x: Tensor, operator: Any) -> bool:
    return place_of(x) is HOST and x.dim() == 0 and operator is not torch.ops.aten.copy_.default


def _reads_values(operator: Any, named: dict[str, Any]) -> bool:
    """Whether it gives the host values, or returns tensors whose sizes depend on them."""
    if operator is torch.ops.aten.copy_.default:
        return not is_on_cuda(named["self"]) and not named.get("non_blocking")
    if operator.overloadpacket.__name__ in _INDEXING:
        is_fill = "values" in named and named["values"].numel() == 1 and len(named["indices"]) == 1
        return not is_fill and any(x.dtype == torch.bool for x in tensors_in(named["indices"]))
    reads = torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags
    return reads and named.get("output_size") is None


def _is_only_the_cpus_read() -> bool:
    """This package's kernels for the CPU check their indices, and so does `one_hot`. CUDA's do not."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "torch.").startswith((__name__, "torch.")):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("flash_attn_compat.") or "one_hot" in frame.f_code.co_names


def _written_by(operator: Any, named: dict[str, Any]) -> list[Tensor]:
    return tensors_in([
        named.get(argument.name)
        for argument in operator._schema.arguments
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _STATISTICS
    ])  # fmt: skip


def _without_writing(older: list[Tensor], written: list[Tensor], operator: Any, args: Any, kwargs: Any) -> Any:
    """The operator's result, with the `older` tensors left as they are."""
    returns = operator._schema.returns
    if older and all(returned.alias_info for returned in returns):
        return None if not returns else written[0] if len(written) == 1 else tuple(written)
    copies = {id(x): x.clone() for x in older}
    args, kwargs = map_tensors(lambda x: copies.get(id(x), x), (args, kwargs))
    return operator(*args, **kwargs)


def _repeat(operator: Function, args: Any, kwargs: Any, outputs: dict[int, Tensor]) -> None:
    results = tensors_in(operator(*args, **kwargs))
    for place, output in outputs.items():
        output.copy_(results[place])


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def captured(launch: Function) -> Function:
    """For the launch of a kernel that PyTorch's dispatcher does not see."""

    def run(*args: Any, **kwargs: Any) -> Any:
        capture = GPU.capture
        if capture is None or not capture.is_active():  # inside an operator, the kernel is replayed with it
            return launch(*args, **kwargs)
        capture.steps.append(partial(launch, *args, **kwargs))
        return None

    return run


class Graph:
    """`torch.cuda.CUDAGraph`."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._steps: list[Callable[[], Any]] | None = None
        self._contexts = ExitStack()

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global", **options: Any) -> None:
        if GPU.capture is not None:
            raise RuntimeError("a CUDA graph is already being captured")
        # Compiled kernels would not pass through the dispatcher.
        self._contexts.enter_context(torch.compiler.set_stance("force_eager"))
        self._contexts.enter_context(torch.jit.optimized_execution(False))
        # A capture draws no random numbers.
        self._contexts.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        GPU.capture = capture = _Capture()
        self._contexts.callback(lambda: [generator.set_state(x) for generator, x in capture.random_states.items()])
        self._contexts.enter_context(capture)
        self._steps = capture.steps

    def capture_end(self) -> None:
        GPU.capture = None
        self._contexts.close()

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("this CUDA graph cannot be replayed, because nothing has been captured")
        # Only inference mode may write to all kinds of tensors. Autocast's casts are among the steps.
        with torch.inference_mode(), torch.autocast(GPU.real.type, enabled=False):
            for step in self._steps:
                step()

    def reset(self) -> None:
        self._steps = None

    def pool(self) -> tuple[int, int]:
        return _pool_handle()

    instantiate = register_generator_state = enable_debug_mode = nothing


class Capturing:
    """`torch.cuda.graph`."""

    def __init__(self, cuda_graph: Graph, pool: Any = None, stream: Any = None, *others: Any, **options: Any) -> None:
        self.cuda_graph = cuda_graph

    def __enter__(self) -> None:
        self.cuda_graph.capture_begin()

    def __exit__(self, *error: Any) -> None:
        self.cuda_graph.capture_end()
