"""The operators of marked tensors. Each runs the CPU's kernel, and gives its results their place."""

import gc
import warnings
from functools import cache, partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from .callers import Function
from .gpu import GPU, HOST, Device, names_cuda
from .marks import BACKEND, KEYS, LAYOUTS, THREAD, alias, kind_of, place_of, prepare, running, set_data, settle
from .private import around_kernel, aten_operator, aten_operators, map_tensors, operators_with_kernel, tensors_in

_C: Any = torch._C
# PyTorch composes these of other operators, on tensors that it makes without a mark.
_BUILT_ON_NEW_TENSORS = """
    combinations corrcoef cov ctc_loss.IntList ctc_loss.Tensor linalg_matrix_rank.atol_rtol_float logdet
    linalg_matrix_rank.atol_rtol_tensor linalg_pinv.atol_rtol_float lstm.data lstm.input max_pool1d nanquantile.scalar
    one_hot pad_sequence _pad_packed_sequence pinverse quantile.scalar _sparse_mm _sparse_mm.reduce where.Scalar
    where.ScalarOther where.ScalarSelf
"""
_libraries: list[Any] = []  # a library's kernels last as long as it does


def patch() -> None:
    if GPU.real.type != "cpu":
        return
    prepare(_intercept_layout)
    _libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
    everywhere, aten = _libraries
    for kind in "CPU", *LAYOUTS:
        everywhere.m.fallback(_marked(kind), _run, False)
    # A fallback yields to a kernel for all backends, and fails inside a dispatch mode, so aten's operators are named.
    composites = operators_with_kernel("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    kernels = operators_with_kernel("CPU") - {"scaled_dot_product_attention"}  # --sdpa's; autograd needs the composite
    for name in kernels | set(filterfalse(_is_view, composites)):
        aten.m.impl(name, BACKEND, partial(_run_named, name), False)
    for operator in aten_operators(_BUILT_ON_NEW_TENSORS):
        for key in BACKEND, f"Autograd{BACKEND}":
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


def _marked(kind: str) -> Any:
    """The key of an operator that has a marked operand, and one of that kind."""
    return getattr(_C.DispatchKey, kind.replace("CPU", BACKEND))


def _is_view(name: str) -> bool:
    returns = _C._get_schema(*f"aten::{name}".partition(".")[::2]).returns
    return any(returned.alias_info and not returned.alias_info.is_write for returned in returns)


def _run_named(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _run(aten_operator(name), *args, **kwargs)


def _run_composite(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    place = _destination(operator.overloadpacket.__name__, tensors_in(args))
    return map_tensors(lambda y: settle(y, place), result)


def _run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel(operator)(*args, **kwargs)


@cache
def _kernel(operator: Any) -> Function:
    arguments = [argument.name for argument in operator._schema.arguments]
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    name, is_mutable = operator.overloadpacket.__name__, operator._schema.is_mutable
    if name == "set_":  # which changes its storage
        return lambda x, *args, **kw: settle(place=place_of(x), x=operator.redispatch(KEYS.cpu, x, *args, **kw))
    keeps_keys = (operator.is_view and name != "_nested_view_from_buffer") or torch.Tag.inplace_view in operator.tags
    calls_others = name.startswith("_foreach") or (is_random and "generator" not in arguments)
    if keeps_keys or calls_others:
        return partial(operator.redispatch, KEYS.cpu)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        place = GPU.place(device) if names_cuda(device) else _destination(name, tensors_in((args, kwargs)))
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def for_the_cpu(x: Tensor) -> Tensor:
            plain = alias(x, GPU.real) if _C._dispatch_keys(x).has(KEYS.marked) else x
            originals[id(plain)] = x, plain
            return plain

        def for_the_caller(y: Tensor) -> Tensor:
            return originals[id(y)][0] if id(y) in originals else settle(y, place)

        with _C._ExcludeDispatchKeyGuard(KEYS.above):
            args, kwargs = map_tensors(for_the_cpu, (args, kwargs))
            if place is not GPU.real and "generator" in arguments:
                args, kwargs = _drawing_at(place, arguments.index("generator"), args, kwargs)
            result = operator(*args, **kwargs)
            for x, plain in originals.values() if is_mutable else ():
                if x is not plain and x.shape != plain.shape:  # an `out` argument was resized
                    set_data(x, alias(plain, HOST))
            return map_tensors(for_the_caller, result)

    return kernel


def _drawing_at(place: Device, position: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    generator = GPU.generator(GPU.index(place))
    if position < len(args):
        return (*args[:position], args[position] or generator, *args[position + 1 :]), kwargs
    return args, {**kwargs, "generator": kwargs.get("generator") or generator}


@cache
def _intercept_layout(layout: str) -> None:
    """Its tensors have the same keys at every place, so this waits until one goes away from home."""
    aten, names = _libraries[1], operators_with_kernel(layout)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in filterfalse(_is_view, names):
            aten.m.impl(name, _marked(layout), partial(_run_named, name), False)
    # Two share their operand's storage anyway, and must give a Parameter a result that Python has not seen.
    for operator in map(aten_operator, names - {"alias", "detach"} | {"_to_copy"}):
        around_kernel(aten, operator, layout, partial(_run_for_layout, operator))


def _run_for_layout(operator: Any, real: Function, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (outer := getattr(THREAD, "running", None)) is operator:
        return real(keys, *args, **kwargs)
    operands = tensors_in((args, kwargs)) if outer is None and kind_of(keys) in LAYOUTS else []
    places = {id(x): place_of(x) for x in operands}
    place = _destination(operator.overloadpacket.__name__, operands) if operands else GPU.real
    with running(operator), _C._ExcludeDispatchKeyGuard(KEYS.above):
        result = operator(*args, **kwargs)  # only within this call does `real` take a number for a tensor
    if not operands:
        return result
    if operator.is_view:  # it may return the very tensor that holds the values
        return map_tensors(lambda y: settle(y.detach(), place), result)
    return map_tensors(lambda y: settle(y, places.get(id(y), place)), result)  # an operand may have a new storage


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
    on_host = [place is HOST for place, dim in operands if dim]
    if any(on_host) and _C._current_autograd_node() is not None:
        return HOST
    return HOST if operands and all(on_host or (place is HOST for place, _ in operands)) else GPU.real
