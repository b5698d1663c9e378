"""The GPU that the program is shown, and the real device behind it."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import device as Device  # reading `torch.device` passes through Python once it is redirected

from .callers import Function


@dataclass
class Gpu:
    real: Device = Device("cpu")  # noqa: RUF009 (it is immutable)
    capability: tuple[int, int] = (8, 0)
    current: int = 0  # as the program set it
    is_split: bool = False  # whether the real device is the CPU, and host.py tells the two sides apart
    is_default: bool = False  # as `set_default_tensor_type` makes it
    is_started: bool = False
    capture: Any = None  # of a graph

    def start(self) -> None:
        if not torch.compiler.is_compiling():
            self.is_started = True

    def wait(self, what: str) -> None:
        """For all that makes the host wait for a GPU."""
        if self.capture is not None and self.capture.is_active():
            self.refuse_in_capture(what)

    def refuse_in_capture(self, what: str) -> None:
        raise RuntimeError(
            f"CUDA error: operation not permitted when stream is capturing: {what} waits for the device, which runs "
            "nothing until the graph is replayed. Move it out of the capture."
        )

    @property
    def module(self) -> Any:
        return getattr(torch, self.real.type)

    @property
    def indexed(self) -> bool:
        """Whether cuda:i is the real kind's device i. Otherwise all indices share one device."""
        return self.real.type in ("npu", "xpu") and self.real.index is None

    def count(self) -> int:
        if self.indexed:
            return int(self.module.device_count())
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        return max(len(visible), int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))

    def index(self, device: Any) -> int:
        if isinstance(device, str):
            device = Device(device)
        index = device if isinstance(device, int) else getattr(device, "index", None)
        return self.current if index is None else index

    def select(self, device: Any) -> None:
        if (index := self.index(device)) >= 0:
            self.start()
            self.current = index
            if self.indexed:
                self.module.set_device(index)

    def place(self, device: Any) -> Any:
        """The real device for a CUDA one, in any spelling. Any other value comes back as it is."""
        if not names_cuda(device):
            return device
        self.start()
        index = self.index(device)  # which refuses a malformed name
        return Device(self.real.type, index) if self.indexed else self.real

    def bound(self, device: Any) -> Any:
        """The same, where PyTorch takes only a device that has an index, or None."""
        return self.place(device) if self.indexed else None

    def indices(self, devices: Any) -> list[int] | None:
        return [self.index(device) for device in devices] if devices and self.indexed else None

    def kind(self, device_type: Any) -> Any:
        """The same, where PyTorch takes a device's type."""
        return self.real.type if isinstance(device_type, str) and names_cuda(device_type) else device_type

    def shown(self, device: Device) -> Device:
        if device.type != self.real.type:
            return device
        return Device("cuda", self.index(device) if self.indexed else self.current)


GPU = Gpu()


def names_cuda(device: Any) -> bool:
    if isinstance(device, Device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "cuda")


def converting(convert: Function, keyword: str, position: int | None = None) -> Function:
    """A wrapper that passes one argument through `convert`, whether it is given by keyword or by position."""

    def wrapper(real: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if keyword in kwargs:
                kwargs[keyword] = convert(kwargs[keyword])
            elif position is not None and position < len(args):
                args = (*args[:position], convert(args[position]), *args[position + 1 :])
            return real(*args, **kwargs)

        return call

    return wrapper
