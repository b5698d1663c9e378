"""Tensors that come from a file, another process or another library. A file that is saved here opens anywhere."""

from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing.reductions
from torch import Tensor, UntypedStorage

from .callers import Function, for_all, program_asks, wrap
from .gpu import GPU, HOST, Device, names_cuda
from .marks import PLACES, place_of, settle
from .placement import is_on_cuda, placed

_ON_DEVICE = "on_redirected_cuda"  # among a tensor's metadata, where PyTorch ignores the names that it does not know
_exported: dict[int, Device] = {}  # the places of the tensors in DLPack's capsules, by address


def patch() -> None:
    # Serves both `map_location="cuda"` and a checkpoint that was saved on CUDA. PyTorch's own handler has priority 20.
    torch.serialization.register_package(19, lambda storage: None, _restore)
    wrap(UntypedStorage, "to", _to)
    for_all(UntypedStorage, "cuda", lambda self, device=None, non_blocking=False: self.to(device=device or "cuda"))
    if not GPU.is_split:
        return
    UntypedStorage.device = property(partial(_device, UntypedStorage.device.__get__))  # type: ignore[assignment]
    for_all(UntypedStorage, "cpu", lambda self: self.to(device="cpu"))
    wrap(UntypedStorage, "clone", _at_the_same_place)
    wrap(Tensor, "untyped_storage", _noting_home)
    wrap(torch.serialization, "_get_restore_location", _noting_the_location)
    wrap(torch._utils, "get_tensor_metadata", _with_the_place)
    wrap(torch._utils, "set_tensor_metadata", _at_its_place)
    # A quantised tensor is saved without metadata, but with its attributes.
    wrap(torch._utils, "_get_obj_state", _with_an_attribute)
    setattr(Tensor, _ON_DEVICE, property(fset=_arrive))
    for kind in Tensor, torch.nn.Parameter:
        ForkingPickler.register(kind, _sent)
    for owner in torch, torch.utils.dlpack:
        wrap(owner, "to_dlpack", _exporting)
        wrap(owner, "from_dlpack", _importing)
    wrap(Tensor, "__dlpack__", _exporting)


def _device(real: Function, storage: UntypedStorage) -> Device:
    """A tensor is rebuilt with `device=storage.device`."""
    place = PLACES.get(storage)
    return real(storage) if place is None else GPU.shown(place) if program_asks() else place


def _noting_home(real: Function) -> Function:
    def untyped_storage(x: Tensor) -> Any:
        storage = real(x)
        # PyTorch also asks for the storages of unmarked tensors that it has just read from a file.
        if (program_asks() or x.is_quantized) and not PLACES.get(storage) and is_on_cuda(x) and storage.device == HOST:
            PLACES.set(storage, GPU.real)
        return storage

    return untyped_storage


def _at_the_same_place(real: Function) -> Function:
    def clone(self: Any) -> Any:
        PLACES.set(copy := real(self), PLACES.get(self))
        return copy

    return clone


def _restore(storage: Any, location: str) -> Any:
    if not names_cuda(location):
        return None
    if GPU.real.type != "cpu":
        return storage.to(device=location)
    PLACES.set(storage, GPU.place(location))
    return storage


def _to(real: Function) -> Function:
    def to(self: Any, *, device: Any, non_blocking: bool = False) -> Any:
        place = placed(device)
        if GPU.real.type != "cpu" or not GPU.holds(place) or self.device.type != "cpu":
            return real(self, device=place, non_blocking=non_blocking)
        if (PLACES.get(self) or placed("cpu")) is not place:
            PLACES.set(self := self.clone(), place)
        return self

    return to


def _noting_the_location(real: Function) -> Function:
    """The file says that every storage was on the CPU, so a dictionary waits for the tensor's own metadata."""

    def get_restore_location(map_location: Any) -> Function:
        def restore(storage: UntypedStorage, location: str) -> Any:
            result = real(map_location)(storage, location)
            getattr(result, "_untyped_storage", result).map_location = map_location
            return result

        return restore

    return get_restore_location


def _with_the_place(real: Function) -> Function:
    return lambda x: {**real(x), _ON_DEVICE: True, str(GPU.shown(place_of(x))): True} if is_on_cuda(x) else real(x)


def _at_its_place(real: Function) -> Function:
    def set_tensor_metadata(x: Tensor, metadata: dict[str, bool]) -> None:
        real(x, metadata)
        if _ON_DEVICE in metadata:
            _arrive(x, next(filter(names_cuda, metadata), "cuda:0"))

    return set_tensor_metadata


def _with_an_attribute(real: Function) -> Function:
    def state(x: Any) -> Any:
        is_needed = isinstance(x, Tensor) and x.is_quantized and is_on_cuda(x)
        return {**(real(x) or {}), _ON_DEVICE: str(GPU.shown(place_of(x)))} if is_needed else real(x)

    return state


def _arrive(x: Tensor, saved_from: str) -> None:
    names = getattr(x.untyped_storage(), "map_location", None) or {}
    if isinstance(names, dict):
        settle(x, placed(names.get(saved_from, saved_from)))


def _sent(x: Tensor) -> Any:
    """As on CUDA, the two processes share its memory."""
    reduced = torch.multiprocessing.reductions.reduce_tensor(x)
    return (_received, (*reduced, GPU.shown(place_of(x)))) if is_on_cuda(x) else reduced


def _received(rebuild: Function, args: Any, device: Device) -> Tensor:
    return settle(rebuild(*args), GPU.place(device) if GPU.is_split else GPU.real)


def _exporting(real: Function) -> Function:
    def to_dlpack(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if program_asks():
            _exported[x.data_ptr()] = place_of(x)
        return real(x, *args, **kwargs)

    return to_dlpack


def _importing(real: Function) -> Function:
    def from_dlpack(ext_tensor: Any, *, device: Any = None, **options: Any) -> Tensor:
        x = real(ext_tensor, **options)
        place = place_of(ext_tensor) if isinstance(ext_tensor, Tensor) else placed("cpu")
        if not hasattr(ext_tensor, "__dlpack__"):
            place = _exported.pop(x.data_ptr(), place)
        return settle(x, place).to(device=device)

    return from_dlpack
