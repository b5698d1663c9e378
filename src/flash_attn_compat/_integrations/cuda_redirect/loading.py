"""Saving and loading. A file that is saved here opens anywhere, and here its tensors return to their sides."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from .callers import Function, for_all, wrap
from .gpu import GPU, converting, names_cuda
from .host import can_cross, on_host, settle
from .placement import HOST

_ON_DEVICE = "on_redirected_cuda"  # among a tensor's metadata, where PyTorch ignores the names that it does not know
_mapped: WeakKeyDictionary[UntypedStorage, torch.device] = WeakKeyDictionary()  # the sides that were asked for


def patch() -> None:
    # Serves both `map_location="cuda"` and a checkpoint that was saved on CUDA. PyTorch's own handler has priority 20.
    torch.serialization.register_package(19, lambda storage: None, _restore)
    wrap(torch.jit, "load", converting(GPU.place, "map_location", 1))
    wrap(UntypedStorage, "to", _to)
    for_all(UntypedStorage, "cuda", lambda self, device=None, non_blocking=False: self.to(device=device or "cuda"))
    if GPU.is_split:
        # A tensor is rebuilt with `device=storage.device`.
        real = UntypedStorage.device.__get__
        UntypedStorage.device = property(lambda self: _mapped.get(self) or real(self))  # type: ignore[assignment]
        wrap(torch.serialization, "_get_restore_location", _noting_the_host)
        wrap(torch._utils, "get_tensor_metadata", _with_the_side)
        wrap(torch._utils, "set_tensor_metadata", _on_its_side)


def _restore(storage: Any, location: str) -> Any:
    if not names_cuda(location):
        return None
    if GPU.real.type != "cpu":
        return storage.to(device=location)
    _mapped[storage] = GPU.place(location)
    return storage


def _to(real: Function) -> Function:
    def to(self: UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
        if GPU.real.type != "cpu" or not names_cuda(device):
            return real(self, device=GPU.place(device), non_blocking=non_blocking)
        return self if _mapped.get(self) is GPU.real else _restore(self.clone(), device)

    return to


def _noting_the_host(real: Function) -> Function:
    def get_restore_location(map_location: Any) -> Function:
        restore = real(map_location)
        if map_location is None or (isinstance(map_location, dict) and "cpu" not in map(str, map_location.values())):
            return restore

        def restore_and_note(storage: UntypedStorage, location: str) -> UntypedStorage:
            if (result := restore(storage, location)).device == HOST:
                _mapped.setdefault(result, HOST)
            return result

        return restore_and_note

    return get_restore_location


def _with_the_side(real: Function) -> Function:
    return lambda x: {**real(x), _ON_DEVICE: True} if can_cross(x) and not on_host(x) else real(x)


def _on_its_side(real: Function) -> Function:
    def set_tensor_metadata(x: Tensor, metadata: dict[str, bool]) -> None:
        real(x, metadata)
        if _ON_DEVICE in metadata and x.untyped_storage() not in _mapped:
            settle(x, False)

    return set_tensor_metadata
