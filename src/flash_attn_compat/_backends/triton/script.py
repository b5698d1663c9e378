"""The allocations and launches of a call, worked out once and then replayed with other tensors.

A script is written over meta tensors, so it depends only on shapes, strides, alignments and options. Writing it
compiles and loads every kernel. A replay skips Triton's search for each of them, which takes longer than a small
kernel runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..._core.dispatch.backend import Unloadable
from ..._core.dispatch.cache import Cache

_ALIGNMENT = 16  # bytes. Triton compiles for whether each address is a multiple of it
_MOST_SCRIPTS = 256
# With its scale fused into the subtraction of the row's maximum, a huge score could exceed that maximum and overflow.
_EXACT = {"enable_fp_fusion": False}

Launch = Callable[[Sequence[Tensor]], None]


@dataclass(frozen=True)
class Pointer:
    """One of a replay's tensors, with all that Triton asks of a tensor when it compiles."""

    index: int
    dtype: torch.dtype
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


class Script:
    def __init__(self, write: Callable[..., Sequence[Tensor]], arguments: tuple[Any, ...]) -> None:
        """`write(script, *arguments)` returns the results. It may make views, but none with an offset."""
        self._places: dict[torch.UntypedStorage, tuple[int, int]] = {}
        self._allocations: list[tuple[Sequence[int], torch.dtype]] = []
        self._launches: list[Launch] = []
        results = write(self, *substituted(arguments, Tensor, self._stand_in))
        self._results = [self._pointer(x).index for x in results]

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._allocations.append((shape, dtype))
        return self._enter(torch.empty(shape, dtype=dtype, device="meta"), 0)

    def launch(self, kernel: Any, grid: tuple[int, int], *arguments: Any, **options: Any) -> None:
        self._launches.append(bind(kernel, grid, substituted(arguments, Tensor, self._pointer), options | _EXACT))

    def replay(self, tensors: list[Tensor]) -> list[Tensor]:
        new_empty = tensors[0].new_empty
        tensors += [new_empty(shape, dtype=dtype) for shape, dtype in self._allocations]
        for launch in self._launches:
            launch(tensors)
        return [tensors[index] for index in self._results]

    def _stand_in(self, x: Tensor) -> Tensor:
        stand_in = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        return self._enter(stand_in, x.data_ptr() % _ALIGNMENT)

    def _enter(self, x: Tensor, misalignment: int) -> Tensor:
        self._places[x.untyped_storage()] = len(self._places), misalignment
        return x

    def _pointer(self, x: Tensor) -> Pointer:
        index, misalignment = self._places[x.untyped_storage()]
        return Pointer(index, x.dtype, misalignment)


class Scripts:
    """Those of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._guard = device, torch.get_device_module(device).device
        self._known: Cache[Script] = Cache(_MOST_SCRIPTS)

    def run(self, write: Callable[..., Sequence[Tensor]], *arguments: Any) -> list[Tensor]:
        """Raises Unloadable only before anything is launched."""
        tensors: list[Tensor] = []
        key = write, _described(arguments, tensors)
        with self._guard(self._device):  # Triton launches on the current device, wherever the tensors are
            script = self._known.get(key) or self._known.keep(key, Script(write, arguments))
            return script.replay(tensors)


def bind(kernel: Any, grid: tuple[int, int], arguments: tuple[Any, ...], options: dict[str, Any]) -> Launch:
    """Compiles and loads a kernel. If its tiles do not fit the shared memory, it loads fewer of them ahead."""
    try:
        launch = kernel.run(*arguments, grid=grid, warmup=True, **options)[(*grid, 1)]
    except Exception as error:  # each stage of the compiler has errors of its own
        if isinstance(error, OutOfResources) and options.get("num_stages", 1) > 1:
            return bind(kernel, grid, arguments, options | {"num_stages": options["num_stages"] - 1})
        summary = " ".join(str(error).split())[:300]
        raise Unloadable(f"Triton cannot build {kernel.__name__} ({type(error).__name__}: {summary})") from error
    fill = _filler(arguments)
    return lambda tensors: launch(*fill(tensors))


def substituted(values: tuple[Any, ...], kind: type, function: Callable[[Any], Any]) -> Any:
    """With `function(x)` for each x of this kind, in nested tuples."""
    found, wanted = list(values), (tuple, kind)
    for place, x in enumerate(values):
        if isinstance(x, wanted):
            found[place] = substituted(x, kind, function) if isinstance(x, tuple) else function(x)
    return getattr(values, "_make", tuple)(found)


def _described(values: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    """All that a script depends on. The tensors are collected in the order of `substituted`."""
    found = []
    for x in values:
        if isinstance(x, tuple):
            x = _described(x, tensors)
        elif x is not None and isinstance(x, Tensor):
            tensors.append(x)
            x = x.shape, x.stride(), x.dtype, x.data_ptr() % _ALIGNMENT
        found.append(x)
    return tuple(found)


def _filler(template: tuple[Any, ...]) -> Callable[[Sequence[Tensor]], tuple[Any, ...]]:
    """A function that puts a replay's tensors in the places of the Pointers."""
    holes = [
        (place, _filler(x) if isinstance(x, tuple) else itemgetter(x.index))
        for place, x in enumerate(template)
        if isinstance(x, (tuple, Pointer))
    ]

    def fill(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        values = list(template)
        for place, filler in holes:
            values[place] = filler(tensors)
        return tuple(values)

    return fill
