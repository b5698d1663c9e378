"""What a backend of the gated delta rule declares and implements."""

from torch import Tensor

from ..dispatch import backend
from ..dispatch.backend import Feature
from .request import Facts, Gradients, Request, Result

FEATURES = {
    "varlen": Feature("cu_seqlens", lambda call: call.cu_seqlens is not None),
    "gva": Feature("more value heads than key heads", lambda call: call.heads != call.heads_k),
    "head_dim_v": Feature("a V head size of its own", lambda call: call.head_dim != call.head_dim_v),
    "l2norm": Feature("use_qk_l2norm_in_kernel", lambda call: call.l2norm),
    "initial_state": Feature("initial_state", lambda call: call.initial_state is not None),
    "final_state": Feature("output_final_state", lambda call: call.output_final_state),
    "backward": Feature("the backward pass", lambda call: call.needs_grad),
    "state_gradient": Feature(
        "a gradient through the initial or final state",
        lambda call: call.needs_grad and (call.initial_state is not None or call.output_final_state),
    ),
}


class Backend(backend.Backend[Facts]):
    """Runs checked, non-empty requests, with autocast off. Reading cu_seqlens on the host is what checks its values."""

    all_features = FEATURES

    def forward(self, request: Request) -> Result:
        raise NotImplementedError

    def backward(self, request: Request, dout: Tensor, dfinal_state: Tensor | None) -> Gradients:
        """Only the inputs are saved: whatever else it needs, a backend computes again."""
        raise NotImplementedError
