"""What every backend declares, whichever operator it serves."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

Facts = TypeVar("Facts")


class Feature(NamedTuple):
    """Something that a call can ask for, and a backend can declare."""

    title: str
    used_by: Callable[[Any], bool]  # of a request or of its facts
    has_gradient: bool = True


class Backend(Generic[Facts]):
    all_features: ClassVar[Mapping[str, Feature]]  # the operator's

    name: str
    devices: tuple[str, ...] | None  # device types; None is any
    dtypes: tuple[torch.dtype, ...]  # of q
    features: frozenset[str]  # keys of all_features; any other is declined
    verified: str  # how far this backend has been run, for `info` and the manual
    built_in: bool = False  # whether every install should have it, so that its absence deserves a warning
    differentiable: bool = False  # whether autograd can record `forward` itself, which eager calls then let it do

    def serves(self, device_type: str) -> bool:
        return self.devices is None or device_type in self.devices

    def unavailable(self) -> str | None:
        """Why this backend cannot run in this process, and what to do about it. May import the vendor's package."""
        return None

    def declines(self, facts: Facts) -> list[str]:
        """Sentences that a user can act on. Extend this with the kernel's own limits."""
        lacking = [feature for name, feature in self.all_features.items() if name not in self.features]
        return [f"{feature.title} is not supported" for feature in lacking if feature.used_by(facts)]

    def details(self, facts: Facts | None = None) -> list[str]:
        """For a backend with several kernels: which one serves these facts, or without facts, the state of each."""
        return []

    def kernel(self, facts: Facts) -> Any:
        """What runs the calls that have these facts. It is cached with the plan, so static decisions belong here."""
        return self
