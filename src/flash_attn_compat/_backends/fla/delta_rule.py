"""The flash-linear-attention package's Triton kernels."""

import os
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..._core.delta_rule.backend import FEATURES, Backend
from ..._core.delta_rule.op import DELTA_RULE
from ..._core.delta_rule.request import AnyCall, Facts, Gradients, Request, Result
from ..._core.dispatch import torch_private

_MODULE = "fla.ops.gated_delta_rule"
_MAX_HEAD_DIM = 256
_OLDEST = Version("0.3.2")
_WITH_TILELANG = Version("0.5")
# Earlier releases are wrong or incomplete with more value heads than key heads, and miss a refilled cu_seqlens.
_COMPLETE = Version("0.6.2")


class Fla(Backend):
    name = "fla"
    devices = ("cuda",)
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    features = frozenset(FEATURES)
    differentiable = True
    has_regimes = False
    verified = (
        "flash-linear-attention 0.6.2's own kernels ran on the CPU in Triton's interpreter, in fp32, "
        "against the float64 recurrence. It has not run on a GPU."
    )

    def unavailable(self) -> str | None:
        try:
            import_module(_MODULE)
        except Exception as error:  # Triton and its driver fail in many ways
            return f"flash-linear-attention cannot be imported ({error}); pip install fla-core"
        if _version() < _OLDEST:
            return f"flash-linear-attention {_version()} is too old; {_OLDEST} or later is needed"
        return None

    def declines(self, facts: Facts) -> list[str]:
        reasons = super().declines(facts)
        if not _is_recurrent(facts) and facts.head_dim > _MAX_HEAD_DIM:
            reasons.append(f"head_dim is {facts.head_dim}, and its chunked kernel takes at most {_MAX_HEAD_DIM}")
        if facts.needs_grad and facts.q.dtype.itemsize == 2 and (facts.head_dim % 2 or facts.head_dim_v % 2):
            reasons.append("its backward pass needs even head sizes in half precision")
        if facts.needs_grad and _backward_is_broken():
            reasons.append(
                "its backward pass is wrong on Hopper with this Triton; upgrade both, or add TileLang and nvcc"
            )
        return reasons

    def forward(self, request: Request) -> Result:
        package = import_module(_MODULE)
        kernel = package.fused_recurrent_gated_delta_rule if _is_recurrent(request) else package.chunk_gated_delta_rule
        inputs = {"q": request.q, "k": request.k, "v": request.v, "g": request.g, "beta": request.beta}
        if request.needs_grad:
            inputs = {name: _without_padding(request, x) for name, x in inputs.items()}
        cu_seqlens, hints = request.cu_seqlens, dict[str, Any]()
        if _version() < _COMPLETE:
            group = request.heads // request.heads_k
            inputs |= {name: inputs[name].repeat_interleave(group, 2) for name in "qk" if group > 1}
            cu_seqlens = None if cu_seqlens is None else cu_seqlens.to(torch.int64, copy=True)
        if cu_seqlens is not None and not _is_recurrent(request):
            use_graph = request.use_graph and not request.needs_grad  # that mode has no backward pass
            hints = {"cu_seqlens_cpu": request.cu_seqlens_cpu, "use_graph": use_graph}
        out, state = kernel(
            **inputs,
            scale=request.scale,
            initial_state=None if request.initial_state is None else request.initial_state.float(),
            output_final_state=request.output_final_state,
            use_qk_l2norm_in_kernel=request.l2norm,
            cu_seqlens=cu_seqlens,  # it keeps the list of chunks for this very tensor, so only the first layer waits
            **{name: hint for name, hint in hints.items() if name in signature(kernel).parameters},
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


def _version() -> Version:
    return Version(import_module("fla").__version__)


def _backward_is_broken() -> bool:
    """The package raises there, unless it can use its TileLang kernel."""
    flags = vars(import_module("fla.utils"))
    affected = flags.get("IS_NVIDIA_HOPPER") and flags.get("TRITON_ABOVE_3_4_0") and not flags.get("TRITON_ABOVE_3_7_1")
    enabled = os.environ.get("FLA_TILELANG") != "0" and os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") != "1"
    has_nvcc = flags.get("has_usable_nvcc", lambda: True)  # earlier releases do not ask
    return bool(affected) and not (_version() >= _WITH_TILELANG and enabled and find_spec("tilelang") and has_nvcc())


def _is_recurrent(facts: AnyCall) -> bool:
    return facts.recurrent and not facts.needs_grad  # the recurrent kernel has no backward pass


def _without_padding(request: Request, x: Tensor) -> Tensor:
    """The kernels write neither outputs nor gradients past cu_seqlens[-1]."""
    if request.cu_seqlens is None:
        return x
    used = torch.arange(request.seqlen, device=x.device) < request.cu_seqlens[-1]
    return x.where(used.view(-1, *[1] * (x.dim() - 2)), 0)


BACKEND = Fla()
