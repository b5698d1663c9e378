"""The gated delta rule as an `Op`."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.fields import replaced
from ..dispatch.gradients import DifferentiableOp
from .checks import LENGTHS, check
from .miniature import Miniature
from .request import Facts, OutputGradients, Request, Result


class DeltaRule(DifferentiableOp[Request, Facts, Result]):
    title, operator_name, backward_name = "gated delta rule", "delta_rule", "delta_rule_backward"
    request_type, facts_type, result_type, saved_type, output_count = Request, Facts, Result, OutputGradients, 2
    differentiable = gradient_fields = ("q", "k", "v", "g", "beta", "initial_state")
    lengths = LENGTHS
    check = staticmethod(check)
    miniature_type = Miniature

    def check_devices(self, call: Any) -> None:
        super().check_devices(replaced(call, cu_seqlens_cpu=None))

    def is_empty(self, request: Request) -> bool:
        return not request.q.numel() or (request.cu_seqlens is not None and request.cu_seqlens.numel() == 1)

    def outputs(self, request: Request, result: Result | None) -> tuple[Tensor, ...]:
        out, state = result or (request.v.new_empty(request.v.shape), None)
        if state is None or not request.output_final_state:
            shape = request.state_shape if request.output_final_state else (0,)
            state = request.q.new_empty(shape, dtype=request.compute_dtype)
        return out, state

    def flops(self, request: Request) -> tuple[int, int]:
        """Each token reads the state with k, writes to it, and reads it with q."""
        forward = 3 * 2 * request.v.numel() * request.head_dim
        return forward, 2 * forward

    def gradients(
        self, request: Request, needed: Collection[str], kept: Sequence[Tensor], doutputs: Sequence[Tensor | None]
    ) -> dict[str, Tensor]:
        dout, dfinal_state = doutputs
        saved = OutputGradients(
            torch.zeros_like(request.v) if dout is None else dout, dfinal_state if request.output_final_state else None
        )
        found = zip(self.differentiable, self.backward_pass(saved, request._replace(needs_grad=True)), strict=True)
        return {name: dx for name, dx in found if getattr(request, name) is not None}

    def run_backward(self, kernel: Any, saved: OutputGradients, request: Request) -> tuple[Tensor, ...]:
        pairs: Any = zip(request, kernel.backward(request, *saved), strict=False)
        return tuple(request.q.new_empty(0) if x is None else dx.to(x.dtype).contiguous() for x, dx in pairs)


DELTA_RULE = DeltaRule()
