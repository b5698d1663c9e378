"""Attention as an `Op`, and its gradient formula."""

from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange, reduce
from torch import Tensor

from ..checks import check_exactly
from ..dispatch import torch_private
from ..dispatch.fields import flat, replaced
from ..dispatch.gradients import DifferentiableOp
from ..dispatch.planner import Plan
from ..dispatch.registration import Operator
from .checks import LENGTHS, check
from .features import without_gradient
from .miniature import Miniature
from .parts import NewTokens
from .request import Facts, Request, Result, Saved
from .sequences import sequences
from .transfers import downloaded

if TYPE_CHECKING:
    from .sharding import Sharding

_WITH_GRADIENTS = ("q", "k", "v", "attn_bias")  # in the order of Gradients


class Attention(DifferentiableOp[Request, Facts, Result]):
    title, operator_name, backward_name = "attention", "forward", "backward"
    request_type, facts_type, result_type, saved_type, output_count = Request, Facts, Result, Saved, 3
    lengths, length_options = LENGTHS, ("max_seqlen_q", "max_seqlen_k")
    unused = NewTokens._fields
    differentiable, gradient_fields = ("q", "k", "v", "qv", "s_aux", "attn_bias"), ("q", "k", "v")
    check = staticmethod(check)
    miniature_type = Miniature

    def __init__(self) -> None:
        super().__init__()
        self._backward_with_bias = self.define_backward("backward_with_bias", _WITH_GRADIENTS)

    def is_empty(self, request: Request) -> bool:
        layout = request.layout
        if not (request.q.numel() and request.k.numel() and layout.max_seqlen_q and layout.max_seqlen_k):
            return True
        offsets, table = layout.cu_seqlens_q, layout.block_table
        return (offsets is not None and offsets.numel() == 1) or (table is not None and not table.numel())

    def traits(self, request: Request) -> Hashable:
        """The size of a page lies where a cache without pages has its length."""
        return self.is_empty(request), request.layout.block_table is not None and request.k.shape

    def is_inference_only(self, request: Request) -> bool:
        return bool(without_gradient(request))

    def with_gradients(self, request: Request, needed: Collection[str]) -> Request:
        if without_gradient(request):
            return request
        return replaced(
            request, options=replaced(request.options, needs_grad=True, needs_bias_grad="attn_bias" in needed)
        )

    def has_every_derivative(self, request: Request) -> bool:
        """PyTorch's unfused attention has them. Off the CPU, the reference could not repeat a kernel's dropout."""
        return super().has_every_derivative(request) or (request.options.dialect == "pytorch" and request.q.is_cpu)

    def backward_operator(self, request: Request) -> Operator:
        return self._backward_with_bias if request.options.needs_bias_grad else self.backward

    def run_recorded(self, plan: Plan, request: Request, tensors: dict[str, Tensor]) -> Result:
        if plan.backend.reads_on_host and not request.q.is_cpu:  # both passes share one download
            request = downloaded(request)
            tensors = self.tensors(request)
        return super().run_recorded(plan, request, tensors)

    def run_traced(self, request: Request) -> Result:
        if (sharding := sharding_of(request)) is not None:
            return sharding.result(self.run(sharding.localize()))
        # vmap and jit traces hide the need for gradients. A backward pass makes up for that, except with dropout.
        if request.scores.dropout_p and (torch_private.is_jit_tracing() or torch_private.in_func_transform()):
            request = replaced(request, needs_grad=not without_gradient(request))
        return super().run_traced(request)

    def outputs(self, request: Request, result: Result | None) -> tuple[Tensor, ...]:
        q, keeps_lse = request.q, request.options.needs_lse or request.options.needs_grad
        out, lse, seed = result or (q.new_empty(request.out_shape), None, None)
        if lse is None or not keeps_lse:
            lse = q.new_empty(request.lse_shape if keeps_lse else (0,), dtype=request.compute_dtype)
        if seed is None:
            seed = q.new_empty(0, dtype=torch.int64) if request.scores.seed is None else request.scores.seed.clone()
        return out.contiguous(), lse.contiguous(), seed

    def flops(self, request: Request) -> tuple[int, int]:
        """As for PyTorch's own attention, every query-key pair of a sequence counts, masked or not."""
        if type(request.q) is Tensor and not request.q.is_meta:
            pairs = sum(sequence.seqlen_q * sequence.seqlen_k for sequence in sequences(request))
        else:  # the lengths cannot be read, so their bounds count
            pairs = request.q.shape[:-2].numel() * request.seqlen_k
        scores, values = (2 * pairs * request.heads * size for size in (request.head_dim, request.head_dim_v))
        return scores + values * (1 if request.qv is None else 2), 3 * scores + 2 * values

    def keep(self, request: Request, outputs: Sequence[Any]) -> Sequence[Tensor | None]:
        out, lse, seed = outputs
        if not request.options.needs_grad:
            lse = None
        elif lse is None:  # the kernel's backward pass does not read it
            lse = out.new_empty(request.lse_shape, dtype=request.compute_dtype)
        return out, lse, request.scores.seed if seed is None or request.scores.seed is None else seed

    def gradients(
        self, request: Request, needed: Collection[str], kept: Sequence[Tensor], doutputs: Sequence[Tensor | None]
    ) -> dict[str, Tensor]:
        (out, lse, seed), (dout, dlse, _) = kept, doutputs
        if seed is not None:
            request = request._replace(seed=seed)
        if not request.options.needs_grad:
            # The forward pass kept no LSE. Compiled inference must still trace, so the operator raises for it, later.
            if request.scores.dropout_p > 0 and not without_gradient(request):
                raise RuntimeError("this call has dropout, and was traced with inputs that do not require gradients")
            request = request._replace(needs_grad=not without_gradient(request))
            with torch.no_grad():
                lse = self.forward(request)[1] if request.options.needs_grad else out.new_empty(0)
        if request.options.needs_grad and request.options.needs_bias_grad != ("attn_bias" in needed):
            request = self.with_gradients(request, needed)
        dout = torch.zeros_like(out) if dout is None else dout
        dlse = dlse if request.options.needs_lse else None
        found = dict(zip(_WITH_GRADIENTS, self.backward_pass(Saved(out, lse, dout), request), strict=False))
        if dlse is not None:
            through_lse = zip(_WITH_GRADIENTS, self._through_lse(request, out, lse, dlse), strict=False)
            found |= {name: found[name] + dx for name, dx in through_lse if name != "v"}
        if request.scores.s_aux is not None and request.options.needs_grad:
            found["s_aux"] = _sink_gradient(request.scores.s_aux, out, lse, dout, dlse)
        return found

    def _through_lse(self, request: Request, out: Tensor, lse: Tensor, dlse: Tensor) -> tuple[Tensor, ...]:
        """The scores' gradient here is p * dlse. Any backward kernel gives that when v = 0 and out . dout = -dlse."""
        product = rearrange(-dlse, "... head q -> ... q head 1")
        # dlse may lie outside the range of fp16, as under loss scaling, so the two factors share its exponent.
        power = (product.abs().log2() / 2).round().clamp(-14, 15).exp2() if out.dtype == torch.float16 else 1
        unit = torch.zeros_like(out)
        unit[..., 0] = 1
        saved = Saved(out=unit * (product / power).to(out.dtype), lse=lse, dout=(unit * power).to(out.dtype))
        return self.backward_pass(saved, request._replace(v=torch.zeros_like(request.v)))

    def run_backward(self, kernel: Any, saved: Saved, request: Request) -> tuple[Tensor, ...]:
        if blockers := without_gradient(request):
            raise NotImplementedError(
                f"there is no gradient through {' or '.join(blockers)}, which is for inference only"
            )
        (out, lse, dout), q, shape = saved, request.q, request.out_shape  # ring attention supplies the three itself
        check_exactly("out", out, shape, q.dtype, q.device)
        check_exactly("dout", dout, shape, q.dtype, q.device)
        check_exactly("softmax_lse", lse, request.lse_shape, request.compute_dtype, q.device)
        return kernel.backward(request, out, lse, dout)[: 4 if request.options.needs_bias_grad else 3]


ATTENTION = Attention()


def sharding_of(request: Request, *others: Any) -> "Sharding | None":
    """None unless an argument is a DTensor."""
    if not any(isinstance(x, Tensor) and hasattr(x, "device_mesh") for x in (*flat(request).values(), *others)):
        return None
    from .sharding import Sharding  # torch.distributed.tensor is slow to import, and some builds lack it

    return Sharding(request)


def _sink_gradient(sinks: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None) -> Tensor:
    delta = reduce(out.to(lse.dtype) * dout, "... q head d -> ... head q", "sum")
    per_row = (sinks[:, None] - lse).exp() * (-delta if dlse is None else dlse - delta)
    return reduce(per_row.where(lse != -torch.inf, 0), "... head q -> head", "sum").to(sinks.dtype)
