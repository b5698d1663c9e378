"""The GPUs that the program is shown, and the real device behind them.

Where the CPU stands for CUDA, a *place* is the host or one index. Each is a `Device("cpu")` that is known by its
identity, so code that is told the truth reads the CPU, and what it makes with `device=x.device` lands beside `x`.
Most processes use one index, their *home*. Its place is `GPU.real`, and its tensors are ordinary ones.
"""

import os
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import device as Device  # reading `torch.device` passes through Python once it is redirected

from .callers import Function

HOST = Device("cpu")
DEFAULT_GENERATOR = torch.default_generator  # home's, where that is the CPU


class Gpu:
    def __init__(self) -> None:
        self.real = Device("cpu")
        self.capability = 8, 0
        self.home: int | None = None  # chosen as the first tensor is placed
        self.others: dict[int, Device] = {}  # the places of the other indices
        self.selected: int | None = None  # by `set_device`, in any thread
        self.thread = threading.local()
        self.generators: dict[int, torch.Generator] = {-1: torch.Generator()}  # by index, with the host's at -1
        self.seed = 0  # of those that have not been made yet
        self.is_split = False  # whether the real device is the CPU, and marks.py tells its places apart
        self.is_default = False  # as `set_default_tensor_type` makes it
        self.is_started = False
        self.capture: Any = None  # of a graph

    @property
    def current(self) -> int:
        """CUDA starts each thread at 0. On other devices, a backward pass has a thread that must find the rank's."""
        return getattr(self.thread, "current", 0 if self.is_split else self.selected or 0)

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
        """Of a CUDA device in any spelling, or of a place. The host's is -1."""
        if device is HOST:
            return -1
        if device is self.real and not self.indexed:
            return self._claim(self.current)
        if isinstance(device, str):
            device = Device(device)
        index = device if isinstance(device, int) else getattr(device, "index", None)
        return next((i for i, x in self.others.items() if x is device), self.current) if index is None else index

    def enter(self, index: int) -> int:
        """Makes it the thread's current index, and returns the one before."""
        before = self.current
        if index >= 0:
            self.start()
            self.thread.current = index
            if self.indexed:
                self.module.set_device(index)
        return before

    def select(self, device: Any) -> None:
        if (index := self.index(device)) >= 0:
            self.enter(index)
            self.selected = index

    def place(self, device: Any) -> Any:
        """The real device for a CUDA one, in any spelling. Any other value comes back as it is."""
        if not names_cuda(device):
            return device
        self.start()
        index = self.index(device)  # which refuses a malformed name
        if self.indexed:
            return Device(self.real.type, index)
        if index == self._claim(index):
            return self.real
        if index < 0:
            raise RuntimeError(f"a device's index must not be negative; got {index}")
        if not self.is_split:
            raise NotImplementedError(
                f"cuda:{index} cannot be redirected to {self.real}, which stands for cuda:{self.home} in this process. "
                "Put all tensors on one index, or use --redirect-cuda=cpu, which keeps the indices apart."
            )
        return self.others.setdefault(index, Device("cpu"))

    def _claim(self, index: int) -> int:
        """Home is the index that the process is likely to work on, even if its first tensor goes to another."""
        if self.home is None:
            if self.is_split:
                has_several = "," in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
                index = int(os.environ.get("LOCAL_RANK", index)) if has_several else index
                index = max(index, 0) if self.selected is None else self.selected
            if self.real.type == "cpu":
                DEFAULT_GENERATOR.set_state(self.generator(index).get_state())
                self.generators[index] = DEFAULT_GENERATOR
            self.home = index
        return self.home

    def holds(self, device: Any) -> bool:
        """Whether it is a place."""
        return device is self.real or device is HOST or any(device is x for x in self.others.values())

    def generator(self, index: int) -> torch.Generator:
        if index not in self.generators:
            self.generators[index] = torch.Generator().manual_seed(self.seed)
        return self.generators[index]

    def bound(self, device: Any) -> Any:
        """The same, where PyTorch takes only a device that has an index, or None."""
        return self.place(device) if self.indexed else None

    def indices(self, devices: Any) -> list[int] | None:
        return [self.index(device) for device in devices] if devices and self.indexed else None

    def kind(self, device_type: Any) -> Any:
        """The same, where PyTorch takes a device's type."""
        return self.real.type if isinstance(device_type, str) and names_cuda(device_type) else device_type

    def shown(self, device: Device) -> Device:
        if device is self.real and self.home is not None:
            return Device("cuda", self.home)
        if device is HOST or device.type != self.real.type:
            return device
        return Device("cuda", self.index(device if self.indexed or self.holds(device) else self.real))


GPU = Gpu()


class OnDevice:
    """`torch.cuda.device`."""

    def __init__(self, device: Any) -> None:
        self.idx = GPU.index(device)

    def __enter__(self) -> None:
        self.before = GPU.enter(self.idx)

    def __exit__(self, *error: Any) -> None:
        GPU.enter(self.before)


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
