"""The flash-linear-attention package's Triton kernels."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...core.delta_rule.backend import FEATURES, Backend
from ...core.delta_rule.op import DELTA_RULE
from ...core.delta_rule.request import AnyCall, Facts, Gradients, Request, Result
from ...core.dispatch import torch_private

_MODULE = "fla.ops.gated_delta_rule"
_MAX_HEAD_DIM = 256


class Fla(Backend):
    name = "fla"
    devices = ("cuda",)
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    features = frozenset(FEATURES)
    differentiable = True
    verified = (
        "flash-linear-attention 0.6.2's own kernels ran on the CPU in Triton's interpreter, in fp32, "
        "against the float64 recurrence. It has not run on a GPU."
    )

    def unavailable(self) -> str | None:
        try:
            import_module(_MODULE)
        except Exception as error:  # Triton and its driver fail in many ways
            return f"flash-linear-attention cannot be imported ({error}); pip install fla-core"
        return None

    def declines(self, facts: Facts) -> list[str]:
        reasons = super().declines(facts)
        if not _is_recurrent(facts) and facts.head_dim > _MAX_HEAD_DIM:
            reasons.append(f"head_dim is {facts.head_dim}, and its chunked kernel takes at most {_MAX_HEAD_DIM}")
        if facts.needs_grad and facts.q.dtype.itemsize == 2 and (facts.head_dim % 2 or facts.head_dim_v % 2):
            reasons.append("its backward pass needs even head sizes in half precision")
        return reasons

    def forward(self, request: Request) -> Result:
        package = import_module(_MODULE)
        kernel = package.fused_recurrent_gated_delta_rule if _is_recurrent(request) else package.chunk_gated_delta_rule
        inputs = {"q": request.q, "k": request.k, "v": request.v, "g": request.g, "beta": request.beta}
        if request.needs_grad:
            inputs = {name: _without_padding(request, x) for name, x in inputs.items()}
        out, state = kernel(
            **inputs,
            scale=request.scale,
            initial_state=None if request.initial_state is None else request.initial_state.float(),
            output_final_state=request.output_final_state,
            use_qk_l2norm_in_kernel=request.l2norm,
            # It caches its chunk list on this tensor's identity, so a buffer that the caller refills needs a copy.
            cu_seqlens=None if request.cu_seqlens is None else request.cu_seqlens.to(torch.int64, copy=True),
        )
        return Result(_without_padding(request, out), state)

    def backward(self, request: Request, dout: Tensor, dfinal_state: Tensor | None) -> Gradients:
        """For traced calls, where the operator hides the package's own graph."""
        fields = [field for field in Request._fields[: len(Gradients._fields)] if getattr(request, field) is not None]
        if (recording := torch_private.autograd_inside_operator()) is None:
            return DELTA_RULE.reference.backward(request, dout, dfinal_state)
        with recording, torch.enable_grad():
            leaves: Any = {field: getattr(request, field).detach().requires_grad_() for field in fields}
            out, state = self.forward(request._replace(**leaves))
            outputs: Any = [out] if dfinal_state is None else [out, state]
            doutputs = [dout] if dfinal_state is None else [dout, dfinal_state]
            grads: Any = torch.autograd.grad(outputs, list(leaves.values()), doutputs)
        return Gradients._make((*grads, None)[: len(Gradients._fields)])


def _is_recurrent(facts: AnyCall) -> bool:
    return facts.recurrent and not facts.needs_grad  # the recurrent kernel has no backward pass


def _without_padding(request: Request, x: Tensor) -> Tensor:
    """The kernels write neither outputs nor gradients past cu_seqlens[-1]."""
    if request.cu_seqlens is None:
        return x
    used = torch.arange(request.seqlen, device=x.device) < request.cu_seqlens[-1]
    return x.where(used.view(-1, *[1] * (x.dim() - 2)), 0)


BACKEND = Fla()
