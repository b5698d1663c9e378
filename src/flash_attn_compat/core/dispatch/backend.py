"""What every backend declares."""

from typing import Any

import torch


class Routable:
    """The declarations that the router reads, for softmax and for linear attention."""

    name: str
    devices: tuple[str, ...] | None  # device types; None is any
    dtypes: tuple[torch.dtype, ...]  # of q
    verified: str  # how far this backend has been run, for `info` and the manual

    def unavailable(self) -> str | None:
        """Why this backend cannot run in this process, and what to do about it. May import the vendor's package."""
        return None

    def details(self, facts: Any = None) -> list[str]:
        """For a backend with several kernels: which one serves these facts, or without facts, the state of each."""
        return []

    def serves(self, device: torch.device) -> bool:
        return self.devices is None or device.type in self.devices
