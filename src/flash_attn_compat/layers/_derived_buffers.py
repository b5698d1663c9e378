"""Buffers that follow from a module's configuration, and so are in no checkpoint."""

import sys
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
    _given: dict[str, Tensor] | None = None  # the caller's values, for a buffer that is on the meta device
    _follows_casts = False

    def _derive(self, name: str, device: torch.device | str | None) -> Tensor:
        raise NotImplementedError

    def _values(self, name: str, device: torch.device | None) -> Tensor:
        """They are on the meta device if the caller assigned them there."""
        buffer = getattr(self, name)
        if buffer.is_meta:
            buffer = (self._given or {}).get(name)
        return self._derive(name, device) if buffer is None else buffer if buffer.is_meta else buffer.to(device)

    def _needed(self, name: str, device: torch.device) -> Tensor:
        values = self._values(name, device)
        if values.is_meta and device.type != "meta":
            raise ValueError(f"{name} was assigned on the meta device, so it has no values; assign it after loading")
        return values

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._derived and name in self._non_persistent_buffers_set and isinstance(value, Tensor):
            if _called_by_loader():
                value = self._values(name, value.device)
            elif value.is_meta and value is not getattr(self, name):
                self._given = {**(self._given or {}), name: value}
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = {name: buffer for name in self._derived if (buffer := self._buffers.get(name)) is not None}
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            moved, self._buffers[name] = getattr(self, name), buffer
            if moved.is_meta and not buffer.is_meta:
                self._given = {**(self._given or {}), name: buffer}
            values = self._values(name, moved.device)
            # A buffer that the caller made persistent has the dtype of the checkpoints that it is saved to.
            cast = self._follows_casts or name not in self._non_persistent_buffers_set
            self._buffers[name] = values.to(moved.dtype) if cast else values
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kw: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kw)
        if local_metadata.get("assign_to_params_buffers"):  # no other memory is coming
            for name in self._non_persistent_buffers_set.intersection(self._derived):
                if (buffer := self._buffers[name]) is not None and buffer.is_meta:
                    self._buffers[name] = self._values(name, torch.get_default_device())


def _called_by_loader() -> bool:
    """transformers 5 assigns `empty_like(buffer)` to each buffer that no checkpoint holds. Its values could be any."""
    if torch.compiler.is_compiling():
        return False
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__setattr__":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return module.startswith("transformers.") and not module.startswith("transformers.models.")
