"""Attention on the extension: allocating its results, and calling it."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._core.attention.backend import Backend, Kernel
from ..._core.attention.features import FEATURES
from ..._core.attention.new_tokens import check_values
from ..._core.attention.request import AnyCall, Facts, Gradients, Request, Result
from ..._core.attention.sequences import INDEX_FIELDS, sequences
from ..._core.precision import as_precise_as
from . import extension

_FP8 = torch.float8_e4m3fn
_BIAS_ENTRIES_AT_ONCE = 2**21


class Cpu(Backend):
    name = "cpu"
    devices = ("cpu",)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    features = frozenset(FEATURES)
    has_regimes = False
    reads_on_host = checks_appends = ignores_autocast = built_in = True
    verified = (
        "Ran natively against a float64 oracle, except for the AMX and Arm builds, "
        "which ran under emulation and are untimed."
    )

    def unavailable(self) -> str | None:
        return extension.load_error

    def kernel(self, facts: Facts) -> Kernel:
        return Launcher(facts)


class Launcher(Kernel):
    def __init__(self, facts: AnyCall) -> None:
        self.dtype, self.has_fp8 = facts.q.dtype, _FP8 in (facts.k.dtype, facts.v.dtype)
        self.out_is_like_q = facts.head_dim == facts.head_dim_v
        self.keeps_order = facts.options.dialect == "pytorch"  # whose outputs lie in memory as q does
        self.keeps_lse = facts.options.needs_lse or facts.options.needs_grad

    def appends(self, request: Request) -> bool:
        return True

    def forward(self, request: Request) -> Result:
        q = request.q
        is_like_q = self.out_is_like_q and (q.is_contiguous() or (self.keeps_order and _has_plain_rows(q)))
        out = torch.empty_like(q) if is_like_q else q.new_empty(request.out_shape)
        lse = q.new_empty(request.lse_shape, dtype=torch.float32) if self.keeps_lse else None
        self.launch(extension.kernels.forward, request, out, lse)
        return Result(out, lse)

    def forward_into(self, request: Request, out: Tensor) -> None:
        self.launch(extension.kernels.forward, request, out, None)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        # The extension writes the gradients of the sequences' tokens, and leaves padding as it finds it.
        padded = any(getattr(request.layout, field) is not None for field in INDEX_FIELDS)
        dq, dk, dv = ((x.new_zeros if padded else x.new_empty)(x.shape) for x in (request.q, request.k, request.v))
        bias = request.scores.attn_bias if request.options.needs_bias_grad else None
        sums = None if bias is None else _bias_sums(request, bias)
        self.launch(extension.kernels.backward, request, out, lse, dout, dq, dk, dv, sums)
        return Gradients(
            dq, dk, dv, None if bias is None or sums is None else sums.sum_to_size(bias.shape).to(bias.dtype)
        )

    def launch(self, kernel: Callable[..., bool], request: Request, *others: Tensor | None) -> None:
        """A kernel returns False, with nothing written, if an index would lead out of a tensor."""
        call = request._replace(k=_exportable(request.k), v=_exportable(request.v)) if self.has_fp8 else request
        precision = extension.SIGNIFICANT_BITS[as_precise_as(self.dtype)]
        if not kernel(extension.instruction_set(), torch.get_num_threads(), call, precision, *others):
            (sequences if request.new.k_new is None else check_values)(request)  # which names the index
            raise ValueError("the offsets, lengths or pages of the sequences changed during the call")


def _bias_sums(request: Request, bias: Tensor) -> Tensor:
    """Where the kernel adds up the bias's gradient. It clears this itself.

    Sequences and key heads that share the bias add to it one after another. A small bias therefore gets copies along
    those axes, so that enough of them can run at once.
    """
    batch, heads, queries, keys = shape = (1,) * (4 - bias.dim()) + bias.shape
    if shape == (request.batch, request.heads, request.seqlen_q, request.seqlen_k) and bias.itemsize == 2:
        return bias.new_empty(shape)  # each entry has only one term
    copies = max(1, _BIAS_ENTRIES_AT_ONCE // (queries * keys))
    heads = heads if heads > 1 else min(request.heads_k, copies)
    batch = batch if batch > 1 else min(request.batch, max(1, copies // heads))
    return bias.new_empty((batch, heads, queries, keys), dtype=torch.float32)


def _has_plain_rows(x: Tensor) -> bool:
    *outer, inner = x.stride()
    return inner == 1 < min(outer)


def _exportable(stored: Tensor) -> Tensor:
    """Older releases of PyTorch cannot pass fp8 through DLPack."""
    return stored.view(torch.uint8) if stored.dtype == _FP8 else stored


BACKEND = Cpu()
