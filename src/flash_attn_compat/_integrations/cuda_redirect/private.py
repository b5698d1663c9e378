"""Small services that PyTorch has only under private names. Each is looked up as it is used, and never on import."""

import warnings
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .callers import Function
from .gpu import GPU


def aten_operators(names: str) -> list[Any]:
    """Those of the names, such as "sum softmax.int", that this release has."""
    parts = (name.partition(".") for name in names.split())
    found = (getattr(getattr(torch.ops.aten, name, None), overload or "default", None) for name, _, overload in parts)
    return [operator for operator in found if operator is not None]


@cache
def aten_operator(name: str) -> Any:
    return aten_operators(name)[0]


def operators_with_kernel(*dispatch_keys: str) -> set[str]:
    """The names of aten's operators that have a kernel for any of the keys."""
    names = (name for key in dispatch_keys for name in torch._C._dispatch_get_registrations_for_dispatch_key(key))
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def operators_without_kernel(dispatch_key: str) -> set[str]:
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    lacking = (
        name for name in names if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, dispatch_key)
    )
    return {name.removeprefix("aten::") for name in lacking}


def out_arguments(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments if argument.is_out]


def has_kernel(operator: Any, dispatch_key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), dispatch_key)


def override(library: torch.library.Library, operator: Any, kernel: Function, key: str, **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(operator, kernel, key, **options)


def before_backend(library: torch.library.Library, operator: Any, kernel: Function) -> None:
    """Run `kernel(backend, *arguments)` in the place of each device's own kernel, which `backend` calls."""
    own_key = torch._C.DispatchKey.BackendSelect

    def select(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(partial(operator.redispatch, keys.remove(own_key)), *args, **kwargs)

    library.impl(operator, select, "BackendSelect", with_keyset=True)


def around_kernel(library: torch.library.Library, operator: Any, key: str, kernel: Function) -> None:
    """Run `kernel(real, keys, *arguments)` in the place of one kernel, which `real(keys, *arguments)` calls.

    Before torch 2.9, a kernel that is replaced cannot be called, so `kernel` goes around all of the operator's.
    """
    if hasattr(torch.library, "get_kernel"):
        real = torch.library.get_kernel(operator, key).call_boxed
        return override(library, operator, partial(kernel, real), key, with_keyset=True)

    def backend(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)

    def select(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A scalar that C++ has put in a tensor comes as a number, which only a few operators take back.
        if not torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
            args = tuple(map(_as_declared, operator._schema.arguments, args))
        return kernel(backend, keys, *args, **kwargs)

    if operator.name() == "aten::_to_copy" or not has_kernel(operator, "BackendSelect"):
        with suppress(RuntimeError):  # another layout has it
            override(library, operator, select, "BackendSelect", with_keyset=True)


def _as_declared(argument: Any, x: Any) -> Any:
    is_number = isinstance(argument.type, torch.TensorType) and isinstance(x, int | float | complex)
    return torch.tensor(x, dtype=type(x), device=GPU.real) if is_number else x  # type: ignore[arg-type]


def fall_back(library: torch.library.Library, operator: Any, kernel: Function) -> None:
    """Run `kernel` wherever the operator, or the one of that name, would find none for the real device."""
    name = operator if isinstance(operator, str) else operator.name()
    packet, _, overload = name.rpartition("::")[2].partition(".")
    key = GPU.real.type.upper().replace("NPU", "PrivateUse1")

    def select(keys: Any, *args: Any, **kwargs: Any) -> Any:
        found = getattr(getattr(getattr(torch.ops, library.ns), packet), overload or "default")
        keys = keys.remove(torch._C.DispatchKey.BackendSelect)
        served = torch._C._dispatch_has_computed_kernel_for_dispatch_key(found.name(), key)
        if served or keys.highestPriorityTypeId().name != key:
            return found.redispatch(keys, *args, **kwargs)
        return kernel(*args, **kwargs)

    with suppress(RuntimeError):  # the operator selects its backend by itself
        library.impl(operator, select, "BackendSelect", with_keyset=True)


def map_tensors(function: Function, tree: Any) -> Any:
    """For an operator's arguments or results."""
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)([map_tensors(function, item) for item in tree])
    if isinstance(tree, dict):
        return {name: map_tensors(function, item) for name, item in tree.items()}
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, tree)
    return found


def wrapped_in(x: Any) -> list[torch.Tensor]:
    """The tensors inside one of `torch.func`'s, or inside a subclass such as DTensor."""
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return [torch._C._functorch.get_unwrapped(x)]
    names = x.__tensor_flatten__()[0] if hasattr(x, "__tensor_flatten__") else ()
    inner = [getattr(x, name) for name in names]
    return [y for y in inner[: 1 if x.is_nested else None] if isinstance(y, torch.Tensor)]  # copies share offsets


def move_offsets(jagged: Any, device: torch.device) -> None:
    """The new offsets stand for the same ragged size as the old ones."""
    sizes = import_module("torch.nested._internal.nested_tensor")
    for name in "_offsets", "_lengths":
        if (old := getattr(jagged, name)) is not None:
            setattr(jagged, name, new := old.to(device))
            sizes._tensor_symint_registry[new] = sizes.get_tensor_symint(old, coeff=1)


class ByStorage:
    """A value for each storage that is alive. In older releases, garbage collection clears a storage's attributes."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[StorageWeakRef, Any]] = {}  # the reference keeps its address from being reused
        self._limit = 64

    def get(self, storage: Any) -> Any:
        return self._entries.get(storage._cdata, (None, None))[1]

    def set(self, storage: Any, value: Any) -> None:
        if value is not self.get(storage):
            self._entries[storage._cdata] = StorageWeakRef(storage), value
        if len(self._entries) > self._limit:
            for address, (reference, _) in self._entries.copy().items():
                if reference.expired():
                    self._entries.pop(address, None)
            self._limit = 64 + 2 * len(self._entries)


def default_device() -> torch.device | None:
    """That of `set_default_device` or `with torch.device(...)`. The public function finds it by making a tensor."""
    with suppress(AttributeError):
        for place in reversed(range(torch._C._len_torch_function_stack())):
            if type(mode := torch._C._get_function_stack_at(place)).__name__ == "DeviceContext":
                return getattr(mode, "asked_for", mode.device)
    return None


def finished_work(result: list[torch.Tensor]) -> Any:
    """What a collective returns with `async_op=True`, for one that has been done already."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def is_coalescing(group: Any) -> bool:
    """Whether the group's collectives are being queued until a `_coalescing_manager` block ends."""
    return (group or torch.distributed.group.WORLD) in torch.distributed.distributed_c10d._world.pg_coalesce_state
