"""What a backend declares and implements."""

from typing import Protocol

from torch import Tensor

from ..dispatch.backend import Routable
from .features import FEATURES, features_of
from .request import Facts, Gradients, Request, Result


class Kernel(Protocol):
    """Runs checked, non-empty requests. Autograd does not record here, and autocast is off.

    A kernel that can write to the caller's tensor may add `forward_into(request, out)`.
    """

    def forward(self, request: Request) -> Result: ...

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        """Gradients from the given `out` and `lse`, which may span more keys than the request holds.

        Sinks need no work here: they are part of `out` and `lse`, and the core derives their own gradient.
        """
        ...


class Backend(Routable):
    features: frozenset[str]  # keys of FEATURES; any other is declined
    reads_on_host: bool = False  # whether it reads lengths on the host, and so can have them checked

    def declines(self, facts: Facts) -> list[str]:
        """Sentences that a user can act on. Extend this with the kernel's own limits."""
        missing = [FEATURES[name].title for name in features_of(facts) if name not in self.features]
        return [f"{title} is not supported" for title in missing]

    def kernel(self, facts: Facts) -> Kernel:
        """The kernel for calls with these facts. It is cached, so static decisions belong here."""
        return self

    def forward(self, request: Request) -> Result:
        raise NotImplementedError

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        raise NotImplementedError
