"""Telling a tensor's place, where the CPU holds the host's tensors and those of every index.

Home's tensors are ordinary ones, and their operators run untouched. The others are *marked* with the dispatch keys of
a backend that is not there, and their storage names their place. PyTorch passes the keys on to views and Parameters,
and sends every other operator to interception.py, in any thread and in the backward pass too. Python sees no subclass
and no mode. Sparse, quantised and nested tensors cannot take the keys, so only the storage of their values is marked.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .gpu import GPU, HOST, Device
from .private import ByStorage, aten_operator, wrapped_in

_C: Any = torch._C
BACKEND = "HPU"  # `x.data = y` accepts its tensors for the CPU's, and PyTorch has no dense kernels for it
LAYOUTS = "SparseCPU", "SparseCsrCPU", "QuantizedCPU", "NestedTensorCPU"
_MARKED_DEVICE = Device(BACKEND.lower())
set_data = Tensor.__base__.data.__set__  # type: ignore[union-attr]

PLACES = ByStorage()  # the host's dense tensors need no entry
KEYS = SimpleNamespace()  # found by `prepare`, since an import must not depend on them
THREAD = threading.local()
_kinds: dict[int, str] = {}


def prepare(intercept_layout: Any) -> None:
    """`intercept_layout` is called with the kind of each tensor that is not dense and goes away from home."""
    KEYS.marked, KEYS.home, KEYS.cpu = getattr(_C.DispatchKey, BACKEND), _C.DispatchKey.CPU, _key_set("CPU")
    KEYS.above = _key_set(f"ADInplaceOrView AutogradFunctionality AutocastCPU Autocast{BACKEND}")
    KEYS.incidental = KEYS.above | _key_set("Conjugate Negative AutogradNestedTensor BackendSelect")
    KEYS.intercept_layout = intercept_layout


def _key_set(names: str) -> Any:
    return reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names.split()))


def kind_of(keys: Any) -> str:
    """The name of the dispatch key that holds the kernels."""
    if (bits := keys.raw_repr()) not in _kinds:
        _kinds[bits] = (keys - KEYS.incidental).highestPriorityTypeId().name
    return _kinds[bits]


def place_of(x: Tensor) -> Device:
    """For a tensor on the CPU."""
    if not GPU.is_split or (kind := kind_of(_C._dispatch_keys(x))) == "CPU":
        return GPU.real
    if kind == BACKEND:
        return HOST if (place := PLACES.get(_storage(x, kind))) is None or place is GPU.real else place
    if kind in LAYOUTS:
        return PLACES.get(_storage(x, kind)) or GPU.real
    return next(map(place_of, wrapped_in(x)), GPU.real)


def _storage(x: Tensor, kind: str) -> Any:
    with _C.DisableTorchFunction():
        if kind in LAYOUTS and x.layout is not torch.strided:
            with running(values := aten_operator("_values" if x.is_sparse else "values")):
                x = values._op_dk(getattr(_C.DispatchKey, kind), x)
        return _C.TensorBase.untyped_storage(x)


@contextmanager
def running(operator: Any) -> Iterator[None]:
    """Within this, the operator's own kernel serves a tensor that is not dense, and its result gets no place."""
    before, THREAD.running = getattr(THREAD, "running", None), operator
    try:
        yield
    finally:
        THREAD.running = before


def settle(x: Any, place: Device) -> Any:
    """Gives a place to a new tensor, and so to all that share its storage."""
    if not GPU.is_split or not isinstance(x, Tensor):
        return x
    kind = kind_of(_C._dispatch_keys(x))
    if kind in LAYOUTS:
        if place is not GPU.real:
            KEYS.intercept_layout(kind)
        PLACES.set(_storage(x, kind), place)
    elif kind not in ("CPU", BACKEND):
        for inner in wrapped_in(x):
            with _C._DisableFuncTorch():
                settle(inner, place)
    elif kind == BACKEND or place is not GPU.real:
        if kind == "CPU" or place is GPU.real:
            set_data(x, alias(x, place))
        if PLACES.get(storage := _storage(x, kind)) or place is not HOST:
            PLACES.set(storage, place)
    return x


def alias(x: Tensor, place: Device) -> Tensor:
    """It has the keys of that place, and leaves the storage's as it is."""
    return Tensor._make_subclass(Tensor, x, device_for_backend_keys=place if place is GPU.real else _MARKED_DEVICE)


def at_home(x: Tensor) -> Tensor:
    """The same memory without a mark, to be read."""
    is_marked = GPU.is_split and _C._dispatch_keys(x).has(KEYS.marked)
    return _crossed(x, GPU.real) if is_marked else x


def arrived(copy: Tensor, place: Device) -> Tensor:
    """Like `settle`, for a copy whose gradient must move back."""
    keys = _C._dispatch_keys(copy)
    if place is not GPU.real and keys.has(KEYS.home) and not keys.has(_C.DispatchKey.Python):
        copy = _crossed(copy, place)
    return settle(copy, place)


def _crossed(x: Tensor, place: Device) -> Tensor:
    if x.requires_grad or wrapped_in(x) or torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
        return _Crossing.apply(x, place)
    with _C._DisableFuncTorch():
        return alias(x, place)


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, place: Device) -> Tensor:
        return alias(x, place)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.source, ctx.target = place_of(inputs[0]), inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return arrived(at_home(gradient).clone(), ctx.source), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return at_home(tangent) if ctx.target is GPU.real else arrived(tangent, ctx.target)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, place: Device) -> tuple[Tensor, int]:
        return _crossed(x, place), in_dims[0]
