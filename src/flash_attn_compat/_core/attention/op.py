"""Attention as an `Op`, and its gradient formula."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange, reduce
from torch import Tensor

from ..checks import check_device, check_dtype, check_shape
from ..dispatch import torch_private
from ..dispatch.fields import replaced
from ..dispatch.op import Op, Plan
from .checks import check, query_axes
from .features import without_gradient
from .request import Facts, Gradients, Request, Result, Saved
from .sequences import sequences
from .transfers import downloaded

if TYPE_CHECKING:
    from .sharding import Sharding


class Attention(Op[Request, Facts, Result]):
    title = "attention"
    operator_names = ("forward", "backward")
    request_type, facts_type, result_type, saved_type, gradients_type = Request, Facts, Result, Saved, Gradients
    differentiable = ("q", "k", "v", "qv", "s_aux")

    def check(self, facts: Facts) -> None:
        check(facts)

    def is_empty(self, facts: Facts) -> bool:
        return 0 in facts.q.shape or 0 in facts.k.shape or 0 in (facts.batch, facts.seqlen_q, facts.seqlen_k)

    def is_inference_only(self, request: Request) -> bool:
        return bool(without_gradient(request))

    def before_recording(self, plan: Plan, request: Request) -> Request:
        return downloaded(request)[0] if plan.backend.reads_on_host and not request.q.is_cpu else request

    def run_traced(self, request: Request) -> Result:
        if (sharding := sharding_of(request)) is not None:
            return sharding.result(self.run(sharding.localize(request)))
        # vmap and jit traces hide the need for gradients. A backward pass makes up for that, except with dropout.
        if request.dropout_p and (torch.jit.is_tracing() or torch_private.in_func_transform()):
            request = replaced(request, needs_grad=not without_gradient(request))
        return super().run_traced(request)

    def outputs(self, request: Request, result: Result | None) -> tuple[Tensor, ...]:
        q, keeps_lse = request.q, request.needs_lse or request.needs_grad
        out, lse, seed = result or (q.new_empty(request.out_shape), None, None)
        if lse is None or not keeps_lse:
            lse = q.new_empty(request.lse_shape if keeps_lse else (0,), dtype=request.compute_dtype)
        if seed is None:
            seed = q.new_empty(0, dtype=torch.int64) if request.seed is None else request.seed.clone()
        return out, lse.contiguous(), seed

    def flops(self, request: Request) -> tuple[int, int]:
        """As for PyTorch's own attention, every query-key pair of a sequence counts, masked or not."""
        if type(request.q) is Tensor and not request.q.is_meta:
            pairs = sum(sequence.seqlen_q * sequence.seqlen_k for sequence in sequences(request))
        else:  # the lengths cannot be read, so their bounds count
            pairs = request.q.shape[:-2].numel() * request.seqlen_k
        scores, values = (2 * pairs * request.heads * size for size in (request.head_dim, request.head_dim_v))
        return scores + values * (1 if request.qv is None else 2), 3 * scores + 2 * values

    def keep(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs

    def gradients(
        self, request: Request, kept: Sequence[Tensor], doutputs: Sequence[Tensor | None]
    ) -> dict[str, Tensor]:
        (out, lse, seed), (dout, dlse, _) = kept, doutputs
        if request.seed is not None and seed is not None:
            request = request._replace(seed=seed)
        if not request.needs_grad:
            # The forward pass kept no LSE. Compiled inference must still trace, so the operator raises for it, later.
            if request.dropout_p > 0 and not without_gradient(request):
                raise RuntimeError("this call has dropout, and was traced with inputs that do not require gradients")
            request = request._replace(needs_grad=not without_gradient(request))
            with torch.no_grad():
                lse = self.forward(request)[1] if request.needs_grad else out.new_empty(0)
        if lse is None:  # the kernel's backward pass does not read it
            lse = out.new_empty(request.lse_shape, dtype=request.compute_dtype)
        dout = torch.zeros_like(out) if dout is None else dout
        dlse = dlse if request.needs_lse else None
        dq, dk, dv = self.backward_pass(Saved(out, lse, dout), request)
        if dlse is not None:
            dq_lse, dk_lse = self._through_lse(request, out, lse, dlse)
            dq, dk = dq + dq_lse, dk + dk_lse
        found = {"q": dq, "k": dk, "v": dv}
        if request.s_aux is not None and request.needs_grad:
            found["s_aux"] = _sink_gradient(request.s_aux, out, lse, dout, dlse)
        return found

    def _through_lse(self, request: Request, out: Tensor, lse: Tensor, dlse: Tensor) -> tuple[Tensor, ...]:
        """The scores' gradient here is p * dlse. Any backward kernel gives that when v = 0 and out . dout = -dlse."""
        product = rearrange(-dlse, "... head q -> ... q head 1")
        # dlse may lie outside the range of fp16, as under loss scaling, so the two factors share its exponent.
        power = (product.abs().log2() / 2).round().clamp(-14, 15).exp2() if out.dtype == torch.float16 else 1
        unit = torch.zeros_like(out)
        unit[..., 0] = 1
        saved = Saved(out=unit * (product / power).to(out.dtype), lse=lse, dout=(unit * power).to(out.dtype))
        return self.backward_pass(saved, request._replace(v=torch.zeros_like(request.v)))[:2]

    def run_backward(self, kernel: Any, saved: Saved, request: Request) -> tuple[Tensor, ...]:
        if blockers := without_gradient(request):
            raise NotImplementedError(
                f"there is no gradient through {' or '.join(blockers)}, which is for inference only"
            )
        # Ring attention supplies these three itself.
        out, lse, dout = saved
        for name, tensor in ("out", out), ("dout", dout), ("softmax_lse", lse):
            check_device(name, tensor, request.q.device)
        *batch, tokens = query_axes(request).items()
        for name, tensor in ("out", out), ("dout", dout):
            check_dtype(name, tensor, (request.q.dtype,))
            check_shape(name, tensor, **query_axes(request), heads=request.heads, head_dim=request.head_dim_v)
        check_dtype("softmax_lse", lse, (request.compute_dtype,))
        check_shape("softmax_lse", lse, **dict([*batch, ("heads", request.heads), tokens]))
        return tuple(kernel.backward(request, out, lse, dout))


ATTENTION = Attention()


def sharding_of(request: Request, *others: Any) -> "Sharding | None":
    """None unless an argument is a DTensor."""
    if not any(isinstance(x, Tensor) and hasattr(x, "device_mesh") for x in (*request, *others)):
        return None
    from .sharding import Sharding  # torch.distributed.tensor is slow to import, and some builds lack it

    return Sharding(request)


def _sink_gradient(sinks: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None) -> Tensor:
    delta = reduce(out.to(lse.dtype) * dout, "... q head d -> ... head q", "sum")
    per_row = (sinks[:, None] - lse).exp() * (-delta if dlse is None else dlse - delta)
    return reduce(per_row.where(lse != -torch.inf, 0), "... head q -> head", "sum").to(sinks.dtype)
