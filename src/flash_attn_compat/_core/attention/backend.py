"""What a backend of attention declares and implements."""

from torch import Tensor

from ..dispatch import backend
from .features import FEATURES
from .request import Facts, Gradients, Request, Result


class Kernel:
    """Runs checked, non-empty requests. Autograd does not record here, and autocast is off."""

    def forward(self, request: Request) -> Result:
        raise NotImplementedError

    def forward_into(self, request: Request, out: Tensor) -> None:
        """For a caller that needs no LSE, and has a contiguous `out` of the right shape, apart from the inputs."""
        out.copy_(self.forward(request).out)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        """Gradients from the given `out` and `lse`, which may span more keys than the request holds.

        Sinks need no work here: they are part of `out` and `lse`, and the core derives their own gradient.
        """
        raise NotImplementedError

    def appends(self, request: Request) -> bool:
        """Whether `forward` takes this request with its new tokens, which `seqused_k` does not count yet.

        Otherwise the append runs first, as a step of its own.
        """
        return False


class Backend(backend.Backend[Facts], Kernel):
    """A backend with one kernel is that kernel. One with several overrides `kernel`."""

    all_features = FEATURES
    reads_on_host: bool = False  # whether it reads lengths on the host, and so can have them checked
    checks_appends: bool = False  # whether `forward` checks the lengths and pages of an append, before it writes

    def kernel(self, facts: Facts) -> Kernel:
        return self
