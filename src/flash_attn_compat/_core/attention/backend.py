"""What a backend of attention declares and implements."""

from torch import Tensor

from ..dispatch import backend
from .features import FEATURES
from .new_tokens import NewTokens
from .request import Facts, Gradients, Request, Result


class Kernel:
    """Runs checked, non-empty requests. Autograd does not record here, and autocast is off."""

    def forward(self, request: Request) -> Result:
        raise NotImplementedError

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        """Gradients from the given `out` and `lse`, which may span more keys than the request holds.

        Sinks need no work here: they are part of `out` and `lse`, and the core derives their own gradient.
        """
        raise NotImplementedError

    def append_and_forward(self, request: Request, new: NewTokens) -> Result | None:
        """For a kernel that can append and attend in one step. With None, nothing was written and the core appends.

        `request.seqused_k` does not count the new tokens yet.
        """
        return None


class Backend(backend.Backend[Facts], Kernel):
    """A backend with one kernel is that kernel. One with several overrides `kernel`."""

    all_features = FEATURES
    reads_on_host: bool = False  # whether it reads lengths on the host, and so can have them checked
    checks_appends: bool = False  # whether `append_and_forward` takes every call, and checks its lengths and pages

    def kernel(self, facts: Facts) -> Kernel:
        return self
