"""CUDA graphs. A capture lists the operators that run, and a replay runs them again on the same tensors.

As on CUDA, a capture leaves the tensors that existed before it unchanged, and a replay skips the program's Python.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .callers import Function, nothing
from .gpu import GPU
from .private import DispatchMode, map_tensors, returns_new_tensors, returns_nothing, tensors_in, written_by

_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})


class _Capture(DispatchMode):
    current: "_Capture | None" = None

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []
        self.allocated: set[int] = set()  # addresses, which stay in use because the steps hold the tensors

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the subclass turns it into operators on plain tensors
        if "c10d" in operator.namespace:
            raise NotImplementedError(
                f"a CUDA graph that holds a collective cannot be redirected to {GPU.real}. Turn on the program's "
                "eager mode, which is usually an option such as enforce_eager=True or --disable-cuda-graph."
            )
        kwargs = kwargs or {}
        if operator.namespace == "profiler" or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)

        written = written_by(operator, args, kwargs)
        older = [x for x in written if _address(x) not in self.allocated]
        result = _without_writing(older, written, operator, args, kwargs)
        inputs = {_address(x) for x in tensors_in((args, kwargs))}
        new = {place: x.detach() for place, x in enumerate(tensors_in(result)) if _address(x) not in inputs}
        self.allocated.update(map(_address, new.values()))
        if operator.namespace == "aten" and operator.overloadpacket.__name__ in _UNINITIALISED:
            # A Triton kernel that would fill it does not run yet, and zero is a valid index.
            self.steps.append(partial(nothing, result.zero_().detach()))
        elif new or written or operator.namespace != "aten":
            args, kwargs = map_tensors(Tensor.detach, (args, kwargs))  # the program may reshape its own in place
            self.steps.append(partial(_repeat, operator, args, kwargs, new))
        return result


def _without_writing(older: list[Tensor], written: list[Tensor], operator: Any, args: Any, kwargs: Any) -> Any:
    """The operator's result, with the `older` tensors left as they are."""
    if older and not returns_new_tensors(operator):
        return None if returns_nothing(operator) else written[0] if len(written) == 1 else tuple(written)
    copies = {id(x): x.clone() for x in older}
    args, kwargs = map_tensors(lambda x: copies.get(id(x), x), (args, kwargs))
    return operator(*args, **kwargs)


def _repeat(operator: Function, args: Any, kwargs: Any, outputs: dict[int, Tensor]) -> None:
    results = tensors_in(operator(*args, **kwargs))
    for place, output in outputs.items():
        output.copy_(results[place])


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def is_capturing() -> bool:
    return _Capture.current is not None


def captured(launch: Function) -> Function:
    """For the launch of a kernel that PyTorch's dispatcher does not see."""

    def run(*args: Any, **kwargs: Any) -> Any:
        capture = _Capture.current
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
        if is_capturing():
            raise RuntimeError("a CUDA graph is already being captured")
        # Compiled kernels would not pass through the dispatcher.
        self._contexts.enter_context(torch.compiler.set_stance("force_eager"))
        self._contexts.enter_context(torch.jit.optimized_execution(False))
        _Capture.current = capture = _Capture()
        self._contexts.enter_context(capture)
        self._steps = capture.steps

    def capture_end(self) -> None:
        _Capture.current = None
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
        return pool_handle()

    instantiate = register_generator_state = enable_debug_mode = nothing


class Capturing:
    """`torch.cuda.graph`."""

    def __init__(self, cuda_graph: Graph, pool: Any = None, stream: Any = None, *others: Any, **options: Any) -> None:
        self.cuda_graph = cuda_graph

    def __enter__(self) -> None:
        self.cuda_graph.capture_begin()

    def __exit__(self, *error: Any) -> None:
        self.cuda_graph.capture_end()


def pool_handle() -> tuple[int, int]:
    """Graphs share no memory here, so all pools are alike."""
    return 0, 1
