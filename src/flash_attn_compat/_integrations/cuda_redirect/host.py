"""The host's tensors, where the CPU stands for CUDA and so holds both sides.

The device's tensors are ordinary ones, and their operators run untouched. The host's are the same but for their
dispatch keys, which are those of a backend that is not there. PyTorch passes the keys on to views and Parameters, and
sends every other operator to `_run`, in any thread and in the backward pass too. Python sees no subclass and no mode.
"""

import gc
from functools import cache, partial, reduce
from itertools import filterfalse
from operator import or_
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .callers import Function
from .gpu import GPU, Device
from .private import aten_operators, map_tensors, operators_with_kernel, tensors_in

_C: Any = torch._C
_BACKEND = "HPU"  # `x.data = y` accepts its tensors for the CPU's, and PyTorch itself has no kernels for it
AUTOCAST = _BACKEND.lower()  # the name under which the host's autocast is kept
_DEVICES = {True: Device(_BACKEND.lower()), False: Device("cpu")}
# PyTorch composes these of other operators, on tensors that it makes without the keys.
_BUILT_ON_NEW_TENSORS = """
    combinations corrcoef cov ctc_loss.IntList ctc_loss.Tensor linalg_matrix_rank.atol_rtol_float logdet
    linalg_matrix_rank.atol_rtol_tensor linalg_pinv.atol_rtol_float nanquantile.scalar one_hot pinverse quantile.scalar
"""
_set_data = Tensor.__base__.data.__set__  # type: ignore[union-attr]

generator = torch.Generator()  # PyTorch's default generator is left to the device
_keys = SimpleNamespace()  # found by `patch`, since an import must not depend on them
_libraries: list[Any] = []  # a library's kernels last as long as it does


def patch() -> None:
    if GPU.real.type != "cpu":
        return
    _keys.host, _keys.cpu = getattr(_C.DispatchKey, _BACKEND), _key_set("CPU")
    _keys.dense = _keys.host, _C.DispatchKey.CPU
    _keys.above = _key_set(f"ADInplaceOrView AutogradFunctionality AutocastCPU Autocast{_BACKEND}")
    _keys.incidental = _keys.above | _key_set("Conjugate Negative")
    _libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
    everywhere, aten = _libraries
    for layout in "", "Sparse", "SparseCsr", "Quantized", "NestedTensor":  # an operand may have one of these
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
        trial = settle(torch.zeros(1, device="cpu"), True)
        if not on_host(trial.neg()) or on_host(trial + torch.zeros(1, device="cpu")):
            raise TypeError("the host's tensors cannot be told from the device's")
    except Exception:
        GPU.is_split = False
        raise
    for x in gc.get_objects():  # what the program made before it called `install()`
        if type(x) is Tensor or type(x) is torch.nn.Parameter:
            settle(x, True)


def _is_view(name: str) -> bool:
    returns = _C._get_schema(*f"aten::{name}".partition(".")[::2]).returns
    return any(returned.alias_info and not returned.alias_info.is_write for returned in returns)


def _key_set(names: str) -> Any:
    return reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names.split()))


def on_host(x: Tensor) -> bool:
    return GPU.is_split and _C._dispatch_keys(x).has(_keys.host)


def can_cross(x: Any) -> bool:
    """Whether it is dense and in memory. Other tensors of the CPU always count as the device's."""
    return GPU.is_split and isinstance(x, Tensor) and _is_dense(x)


def _is_dense(x: Tensor) -> bool:
    return (_C._dispatch_keys(x) - _keys.incidental).highestPriorityTypeId() in _keys.dense


def settle(x: Any, host: bool) -> Any:
    """Puts a new tensor on one side, in place."""
    if can_cross(x) and on_host(x) != host:
        _set_data(x, _alias(x, host))
    return x


def seen_from(host: bool, x: Tensor) -> Tensor:
    """The same memory as a tensor of one side. A gradient crosses back."""
    if not can_cross(x) or on_host(x) == host:
        return x
    has_tangent = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
    return _Crossing.apply(x, host) if x.requires_grad or has_tangent else _alias(x, host)


class _Crossing(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, host: bool) -> Tensor:
        return _alias(x, host)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.host = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return seen_from(not ctx.host, gradient).clone(), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return seen_from(ctx.host, tangent)


def _alias(x: Tensor, host: bool) -> Tensor:
    return Tensor._make_subclass(Tensor, x, device_for_backend_keys=_DEVICES[host])


def _run_named(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _run(_named(name), *args, **kwargs)


@cache
def _named(name: str) -> Any:
    return aten_operators(name)[0]


def _run_composite(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    return settle(result, on_host(args[0]))


def _run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel(operator)(*args, **kwargs)


@cache
def _kernel(operator: Any) -> Function:
    arguments = [argument.name for argument in operator._schema.arguments]
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    name, is_mutable = operator.overloadpacket.__name__, operator._schema.is_mutable
    is_view = operator.is_view and name != "_nested_view_from_buffer"  # a nested tensor cannot have the host's keys
    if is_view or torch.Tag.inplace_view in operator.tags or (is_random and "generator" not in arguments):
        return partial(operator.redispatch, _keys.cpu)  # it keeps its operand's keys, or calls operators that come here

    def kernel(*args: Any, **kwargs: Any) -> Any:
        to_host = _lands_on_host(name, tensors_in((args, kwargs)))
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def for_the_cpu(x: Tensor) -> Tensor:
            if not on_host(x):
                return x
            alias = _alias(x, False)
            originals[id(alias)] = x, alias
            return alias

        def for_the_caller(y: Tensor) -> Tensor:
            return originals[id(y)][0] if id(y) in originals else settle(y, to_host)

        with _C._ExcludeDispatchKeyGuard(_keys.above):
            args, kwargs = map_tensors(for_the_cpu, (args, kwargs))
            if to_host and "generator" in arguments:
                args, kwargs = _with_the_generator(arguments.index("generator"), args, kwargs)
            result = operator(*args, **kwargs)
            for x, alias in originals.values() if is_mutable else ():
                if x.shape != alias.shape:  # an `out` argument was resized
                    _set_data(x, _alias(alias, True))
            return map_tensors(for_the_caller, result)

    return kernel


def _lands_on_host(name: str, operands: list[Tensor]) -> bool:
    """As on CUDA, the device takes the host's scalars and indices.

    PyTorch's C++ makes its own scalars, indices and zeroed gradients without the keys, so those do not count.
    """
    if name.lstrip("_").startswith(("copy_", "index", "foreach_copy")):
        return on_host(operands[0])
    sides = [on_host(x) for x in operands if x.dim()]
    if not sides:
        return all(map(on_host, operands))
    return all(sides) or (any(sides) and _C._current_autograd_node() is not None)


def _with_the_generator(place: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if place < len(args):
        return (*args[:place], args[place] or generator, *args[place + 1 :]), kwargs
    return args, {**kwargs, "generator": kwargs.get("generator") or generator}
