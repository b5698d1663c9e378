"""What every backend declares, whichever operator it serves."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch

from .fields import flat

Facts = TypeVar("Facts")


class Feature(NamedTuple):
    """Something that a call can ask for, and a backend can declare. No length decides whether a call uses it."""

    title: str
    used_by: Callable[[Any], bool]  # of a request or of its facts
    has_gradient: bool = True


class Unloadable(Exception):
    """A kernel could not be compiled or loaded, and nothing has run. From now on its backend declines such calls."""


class Candidate(Protocol):
    """One way to serve a call: a backend, or a choice among its vendor's operators. It is hashable."""

    @property
    def name(self) -> str: ...

    def kernel(self, facts: Any) -> Any: ...


class Backend(Generic[Facts]):
    all_features: ClassVar[Mapping[str, Feature]]  # the operator's

    name: str
    devices: tuple[str, ...] | None  # device types; None is any
    dtypes: tuple[torch.dtype, ...]  # of q
    features: frozenset[str]  # keys of all_features; any other is declined
    verified: str  # how far this backend has been run, for `info` and the manual
    built_in: bool = False  # whether every install should have it, so that its absence deserves a warning
    differentiable: bool = False  # whether autograd can record `forward` itself, which eager calls then let it do
    ignores_autocast: bool = False  # whether `forward` has none of the operators that autocast would change
    has_regimes: bool = True  # False if no length and no setting bears on its answers, or on its choice of kernel

    def serves(self, device_type: str) -> bool:
        return self.devices is None or device_type in self.devices

    def unavailable(self) -> str | None:
        """Why this backend cannot run in this process, and what to do about it. May import the vendor's package."""
        return None

    def lacks(self, facts: Facts) -> list[Feature]:
        return [x for name, x in self.all_features.items() if name not in self.features and x.used_by(facts)]

    def declines(self, facts: Facts) -> list[str]:
        """Why it cannot serve the call, in sentences that a user can act on. Extend this with the kernel's limits."""
        return [f"{feature.title} is not supported" for feature in self.lacks(facts)]

    def would_rather_not(self, facts: Facts) -> list[str]:
        """Why it would serve the call badly. It then gets the call only if no other backend wants it."""
        return []

    def unproven(self, facts: Facts) -> Iterable[Candidate]:
        """On hardware where it has never run, its ways to serve the call. The first to pass first_use.py serves."""
        return ()

    def regime(self, request: Any) -> Hashable:
        """Those lengths and settings, or classes of them, on which its answers and its choice of kernel depend.

        It is asked on every call, and a new value makes a new plan. By default every length counts.
        """
        return tuple(getattr(value, "shape", value) for value in flat(request).values())

    def details(self, facts: Facts | None = None) -> list[str]:
        """For a backend with several kernels: which one serves these facts, or without facts, the state of each."""
        return []

    def kernel(self, facts: Facts) -> Any:
        """What runs the calls with these facts, and those in the same regime. It holds what their launches share."""
        return self
