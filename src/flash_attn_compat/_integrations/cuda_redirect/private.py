"""Small services that PyTorch has only under private names. Each is looked up as it is used, and never on import."""

import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from .callers import Function
from .gpu import GPU


def aten_operators(names: str) -> list[Any]:
    """Those of the names, such as "sum softmax.int", that this release has."""
    parts = (name.partition(".") for name in names.split())
    found = (getattr(getattr(torch.ops.aten, name, None), overload or "default", None) for name, _, overload in parts)
    return [operator for operator in found if operator is not None]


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


def override(library: torch.library.Library, operator: Any, kernel: Function, dispatch_key: str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(operator, kernel, dispatch_key)


def before_backend(library: torch.library.Library, operator: Any, kernel: Function) -> None:
    """Run `kernel(backend, *arguments)` in the place of each device's own kernel, which `backend` calls."""
    own_key = torch._C.DispatchKey.BackendSelect

    def select(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(partial(operator.redispatch, keys.remove(own_key)), *args, **kwargs)

    library.impl(operator, select, "BackendSelect", with_keyset=True)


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


def default_device() -> torch.device | None:
    """That of `set_default_device` or `with torch.device(...)`. The public function finds it by making a tensor."""
    with suppress(AttributeError):
        for place in reversed(range(torch._C._len_torch_function_stack())):
            if type(mode := torch._C._get_function_stack_at(place)).__name__ == "DeviceContext":
                return mode.device
    return None


def finished_work(result: list[torch.Tensor]) -> Any:
    """What a collective returns with `async_op=True`, for one that has been done already."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def is_coalescing(group: Any) -> bool:
    """Whether the group's collectives are being queued until a `_coalescing_manager` block ends."""
    return (group or torch.distributed.group.WORLD) in torch.distributed.distributed_c10d._world.pg_coalesce_state
