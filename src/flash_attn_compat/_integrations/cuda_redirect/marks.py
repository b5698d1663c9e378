"""Telling a tensor's place, where the CPU holds the host's tensors and those of every index.

Home's tensors are ordinary ones, and their operators run untouched. The others are *marked* with the dispatch keys of
a backend that is not there, and their storage names their place. PyTorch passes the keys on to views and Parameters,
and sends every other operator to `_run`, in any thread and in the backward pass too. Python sees no subclass or mode.

Sparse, quantised and nested tensors cannot take the keys, so only the storage of their values is marked. Once there is
such a tensor away from home, the operators that have kernels for its layout pass through `_run_for_layout`.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial, reduce
from itertools import filterfalse
from operator import or_
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .callers import Function
from .gpu import GPU, HOST, Device
from .private import (
    ByStorage,
    around_kernel,
    aten_operators,
    map_tensors,
    operators_with_kernel,
    tensors_in,
    wrapped_in,
)

_C: Any = torch._C
_BACKEND = "HPU"  # `x.data = y` accepts its tensors for the CPU's, and PyTorch itself has no kernels for it
MARKED = _BACKEND.lower()
_MARKED_DEVICE = Device(MARKED)
_LAYOUTS = "Sparse", "SparseCsr", "Quantized", "NestedTensor"
# PyTorch composes these of other operators, on tensors that it makes without the keys.
_BUILT_ON_NEW_TENSORS = """
    combinations corrcoef cov ctc_loss.IntList ctc_loss.Tensor linalg_matrix_rank.atol_rtol_float logdet
    linalg_matrix_rank.atol_rtol_tensor linalg_pinv.atol_rtol_float nanquantile.scalar one_hot pinverse quantile.scalar
"""
_set_data = Tensor.__base__.data.__set__  # type: ignore[union-attr]

PLACES = ByStorage()  # the host's dense tensors need no entry
_thread = threading.local()
_keys = SimpleNamespace()  # found by `patch`, since an import must not depend on them
_libraries: list[Any] = []  # a library's kernels last as long as it does


def patch() -> None:
    if GPU.real.type != "cpu":
        return
    _keys.marked, _keys.home, _keys.cpu = getattr(_C.DispatchKey, _BACKEND), _C.DispatchKey.CPU, _key_set("CPU")
    _keys.layouts = {getattr(_C.DispatchKey, f"{layout}CPU") for layout in _LAYOUTS}
    _keys.above = _key_set(f"ADInplaceOrView AutogradFunctionality AutocastCPU Autocast{_BACKEND}")
    _keys.incidental = _keys.above | _key_set("Conjugate Negative AutogradNestedTensor BackendSelect")
    _libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
    everywhere, aten = _libraries
    for layout in "", *_LAYOUTS:  # an operand may have one of these
        everywhere.m.fallback(getattr(_C.DispatchKey, layout + _BACKEND), _run, False)
    # A fallback yields to a kernel for all backends, and fails inside a dispatch mode, so aten's operators are named.
    composites = operators_with_kernel("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    kernels = operators_with_kernel("CPU") - {"scaled_dot_product_attention"}  # --sdpa's; autograd needs the composite
    for name in kernels | set(filterfalse(_is_view, composites)):
        aten.m.impl(name, _BACKEND, partial(_run_named, name), False)
    for operator in aten_operators(_BUILT_ON_NEW_TENSORS):
        for key in _BACKEND, f"Autograd{_BACKEND}":
            aten.impl(operator, partial(_run_composite, operator), key)
    GPU.is_split = True
    try:  # every name is tried before the program's tensors depend on it
        trial = settle(torch.zeros(1, device="cpu"), HOST)
        if place_of(trial.neg()) is not HOST or place_of(trial + torch.zeros(1, device="cpu")) is HOST:
            raise TypeError("the host's tensors cannot be told from the device's")
    except Exception:
        GPU.is_split = False
        raise
    for x in gc.get_objects():  # what the program made before it called `install()`
        if type(x) is Tensor or type(x) is torch.nn.Parameter:
            settle(x, HOST)


def _is_view(name: str) -> bool:
    returns = _C._get_schema(*f"aten::{name}".partition(".")[::2]).returns
    return any(returned.alias_info and not returned.alias_info.is_write for returned in returns)


def _key_set(names: str) -> Any:
    return reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names.split()))


def _kind(keys: Any) -> Any:
    return (keys - _keys.incidental).highestPriorityTypeId()


def place_of(x: Tensor) -> Device:
    """For a tensor on the CPU."""
    if not GPU.is_split or (kind := _kind(_C._dispatch_keys(x))) == _keys.home:
        return GPU.real
    if kind == _keys.marked:
        return HOST if (place := PLACES.get(_storage(x, kind))) is None or place is GPU.real else place
    if kind in _keys.layouts:
        return PLACES.get(_storage(x, kind)) or GPU.real
    return next(map(place_of, wrapped_in(x)), GPU.real)


def _storage(x: Tensor, kind: Any) -> Any:
    with _C.DisableTorchFunction():
        if kind != _keys.marked and x.layout is not torch.strided:
            with _running(values := _named("_values" if x.is_sparse else "values")):
                x = values._op_dk(kind, x)
        return _C.TensorBase.untyped_storage(x)


def settle(x: Any, place: Device) -> Any:
    """Gives a place to a new tensor, and so to all that share its storage."""
    if not GPU.is_split or not isinstance(x, Tensor):
        return x
    kind = _kind(_C._dispatch_keys(x))
    if kind == _keys.home and place is GPU.real:
        return x
    if kind in _keys.layouts:
        if place is not GPU.real:
            _intercept(kind.name)
    elif kind != _keys.home and kind != _keys.marked:
        for inner in wrapped_in(x):
            with _C._DisableFuncTorch():
                settle(inner, place)
        return x
    elif (kind == _keys.home) != (place is GPU.real):
        _set_data(x, _alias(x, place))
    if PLACES.get(storage := _storage(x, kind)) or place is not HOST or kind in _keys.layouts:
        PLACES.set(storage, place)
    return x


def at_home(x: Tensor) -> Tensor:
    """The same memory without a mark, to be read."""
    is_marked = place_of(x) is not GPU.real and _C._dispatch_keys(x).has(_keys.marked)
    return _crossed(x, GPU.real) if is_marked else x


def arrived(copy: Tensor, place: Device) -> Tensor:
    """Like `settle`, for a copy whose gradient must move back."""
    keys = _C._dispatch_keys(copy)
    if place is not GPU.real and keys.has(_keys.home) and not keys.has(_C.DispatchKey.Python):
        copy = _crossed(copy, place)
    return settle(copy, place)


def _crossed(x: Tensor, place: Device) -> Tensor:
    is_plain = not x.requires_grad and not wrapped_in(x) and torch.autograd.forward_ad.unpack_dual(x).tangent is None
    with _C._DisableFuncTorch() if is_plain else nullcontext():
        return _alias(x, place) if is_plain else _Crossing.apply(x, place)


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, place: Device) -> Tensor:
        return _alias(x, place)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.places = place_of(inputs[0]), inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return arrived(at_home(gradient).clone(), ctx.places[0]), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return at_home(tangent) if ctx.places[1] is GPU.real else arrived(tangent, ctx.places[1])

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, place: Device) -> tuple[Tensor, int]:
        return _crossed(x, place), in_dims[0]


def _alias(x: Tensor, place: Device) -> Tensor:
    return Tensor._make_subclass(Tensor, x, device_for_backend_keys=place if place is GPU.real else _MARKED_DEVICE)


def _run_named(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _run(_named(name), *args, **kwargs)


@cache
def _named(name: str) -> Any:
    return aten_operators(name)[0]


def _run_composite(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    return settle(result, place_of(args[0]))


def _run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel(operator)(*args, **kwargs)


@cache
def _kernel(operator: Any) -> Function:
    arguments = [argument.name for argument in operator._schema.arguments]
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    name, is_mutable = operator.overloadpacket.__name__, operator._schema.is_mutable
    if name == "set_":  # which changes its storage
        return lambda x, *args, **kw: settle(place=place_of(x), x=operator.redispatch(_keys.cpu, x, *args, **kw))
    keeps_keys = (operator.is_view and name != "_nested_view_from_buffer") or torch.Tag.inplace_view in operator.tags
    calls_others = name.startswith("_foreach") or (is_random and "generator" not in arguments)
    if keeps_keys or calls_others:
        return partial(operator.redispatch, _keys.cpu)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        place = _destination(name, tensors_in((args, kwargs)))
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def for_the_cpu(x: Tensor) -> Tensor:
            alias = _alias(x, GPU.real) if _C._dispatch_keys(x).has(_keys.marked) else x
            originals[id(alias)] = x, alias
            return alias

        def for_the_caller(y: Tensor) -> Tensor:
            return originals[id(y)][0] if id(y) in originals else settle(y, place)

        with _C._ExcludeDispatchKeyGuard(_keys.above):
            args, kwargs = map_tensors(for_the_cpu, (args, kwargs))
            if place is not GPU.real and "generator" in arguments:
                args, kwargs = _drawing_at(place, arguments.index("generator"), args, kwargs)
            result = operator(*args, **kwargs)
            for x, alias in originals.values() if is_mutable else ():
                if x is not alias and x.shape != alias.shape:  # an `out` argument was resized
                    _set_data(x, _alias(alias, HOST))
            return map_tensors(for_the_caller, result)

    return kernel


@cache
def _intercept(key: str) -> None:
    # Two share their operand's storage, and give a subclass or a Parameter a result that Python has not seen.
    for operator in aten_operators(" ".join(operators_with_kernel(key) - {"alias", "detach"} | {"_to_copy"})):
        around_kernel(_libraries[1], operator, key, partial(_run_for_layout, operator))


def _run_for_layout(operator: Any, real: Function, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    running = getattr(_thread, "running", None)
    if running is operator:
        return real(keys, *args, **kwargs)
    is_outermost = running is None and _kind(keys) in _keys.layouts
    operands = tensors_in((args, kwargs)) if is_outermost else []
    places = {id(x): place_of(x) for x in operands}
    place = _destination(operator.overloadpacket.__name__, operands) if operands else GPU.real
    with _running(operator), _C._ExcludeDispatchKeyGuard(_keys.above):
        result = operator(*args, **kwargs)  # only within this call does `real` take a number for a tensor
    if not operands:
        return result
    if operator.is_view:  # it may return the very tensor that holds the values
        return map_tensors(lambda y: settle(y.detach(), place), result)
    return map_tensors(lambda y: settle(y, places.get(id(y), place)), result)  # an operand may have a new storage


@contextmanager
def _running(operator: Any) -> Iterator[None]:
    before, _thread.running = getattr(_thread, "running", None), operator
    try:
        yield
    finally:
        _thread.running = before


def _destination(name: str, operands: list[Tensor]) -> Device:
    if name.lstrip("_").startswith(("copy_", "index")):  # the other operands may be anywhere
        return place_of(operands[0])
    return meeting([(place_of(x), x.dim()) for x in operands])


def meeting(operands: list[tuple[Device, int]]) -> Device:
    """The place of a result, from its operands' places and dimensions. As on CUDA, a device takes the host's scalars.

    PyTorch's C++ makes its own scalars, indices and zeroed gradients without a mark, so they give way to the others.
    """
    for place, _ in operands:
        if place is not HOST and place is not GPU.real:
            return place
    on_host = [place is HOST for place, dim in operands if dim] or [place is HOST for place, _ in operands]
    return HOST if any(on_host) and (all(on_host) or _C._current_autograd_node() is not None) else GPU.real


def _drawing_at(place: Device, position: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    generator = GPU.generator(GPU.index(place))
    if position < len(args):
        return (*args[:position], args[position] or generator, *args[position + 1 :]), kwargs
    return args, {**kwargs, "generator": kwargs.get("generator") or generator}
