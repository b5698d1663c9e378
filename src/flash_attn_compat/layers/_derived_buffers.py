"""Buffers that follow from a module's configuration, and so are in no checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class DerivedBuffers(nn.Module):
    """Keeps the buffers named in `_derived` correct through `to_empty`, casts, and loading on the meta device.

    Loaders give such buffers uninitialised memory and expect the model to fill it, and a cast to half precision rounds
    them permanently. Values that the caller has put in a buffer are kept.
    """

    _derived: tuple[str, ...] = ()
    _unloaded: frozenset[str] = frozenset()  # built for a loader, which has yet to give them memory
    _follows_casts = False

    def __init__(self) -> None:
        super().__init__()
        if _building_on_meta():
            self._unloaded = frozenset(self._derived)

    def _derive(self, name: str, device: torch.device | str | None) -> Tensor:
        raise NotImplementedError

    def _values(self, name: str, device: torch.device | None) -> Tensor:
        buffer = getattr(self, name)
        return self._derive(name, device) if buffer.is_meta else buffer.to(device)

    def __setattr__(self, name: str, value: Any) -> None:
        # transformers 5 assigns `empty_like(buffer)` to each buffer that its checkpoint does not hold.
        if name in self._derived and isinstance(value, Tensor) and not value.is_meta and self._awaits_memory(name):
            value = self._values(name, value.device)
            self._unloaded -= {name}
        super().__setattr__(name, value)

    def _awaits_memory(self, name: str) -> bool:
        buffer = self._buffers.get(name)
        return (
            buffer is not None
            and name in self._non_persistent_buffers_set
            and (buffer.is_meta or name in self._unloaded)
            and not _building_on_meta()
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = {name: buffer for name in self._derived if (buffer := self._buffers.get(name)) is not None}
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            moved, self._buffers[name] = getattr(self, name), buffer
            values = self._values(name, moved.device)
            # A buffer that the caller made persistent has the dtype of the checkpoints that it is saved to.
            cast = self._follows_casts or name not in self._non_persistent_buffers_set
            self._buffers[name] = values.to(moved.dtype) if cast else values
            if not (moved.is_meta or _building_on_meta()):
                self._unloaded -= {name}
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kw: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kw)
        if local_metadata.get("assign_to_params_buffers"):  # no other memory is coming
            for name in filter(self._awaits_memory, self._derived):
                setattr(self, name, torch.empty(0))


def _building_on_meta() -> bool:
    return torch.empty(0).is_meta
