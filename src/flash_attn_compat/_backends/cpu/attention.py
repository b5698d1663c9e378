"""Attention on the extension: allocating its results, and calling it."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from ..._core.attention.backend import Backend
from ..._core.attention.cache_write import written_tensors
from ..._core.attention.features import FEATURES
from ..._core.attention.new_tokens import NewTokens, check_values
from ..._core.attention.request import Gradients, Request, Result
from ..._core.attention.sequences import INDEX_TENSORS, sequences
from . import extension

_AS_PRECISE_AS = {"high": torch.float16, "tf32": torch.float16, "medium": torch.bfloat16, "bf16": torch.bfloat16}


class Cpu(Backend):
    name = "cpu"
    devices = ("cpu",)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    features = frozenset(FEATURES)
    reads_on_host = checks_appends = built_in = True
    verified = (
        "Ran natively against a float64 oracle, except for the AMX and Arm builds, "
        "which ran under emulation and are untimed."
    )

    def unavailable(self) -> str | None:
        return extension.load_error

    def append_and_forward(self, request: Request, new: NewTokens) -> Result:
        torch.autograd.graph.increment_version(written_tensors(request))
        return self.forward(request, new)

    def forward(self, request: Request, new: NewTokens | None = None) -> Result:
        q, keeps_lse = request.q, request.needs_lse or request.needs_grad
        out = q.new_empty(request.out_shape)
        lse = q.new_empty(request.lse_shape, dtype=torch.float32) if keeps_lse else None
        if request.k_scale is not None or request.v_scale is not None:
            request = request._replace(k=_exportable(request.k), v=_exportable(request.v))
        if not _run(extension.kernels.forward, request, out, lse, new):
            _name_the_bad_index(request, new)
        return Result(out, lse)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        # The extension writes the gradients of the sequences' tokens, and leaves padding as it finds it.
        padded = any(x is not None for x in INDEX_TENSORS(request))
        gradients = [(x.new_zeros if padded else x.new_empty)(x.shape) for x in (request.q, request.k, request.v)]
        if not _run(extension.kernels.backward, request, out, lse, dout, *gradients):
            _name_the_bad_index(request, None)
        return Gradients(*gradients)


def _run(kernel: Callable[..., bool], request: Request, *others: object) -> bool:
    """False, with nothing written, if an index would lead out of a tensor."""
    return kernel(extension.instruction_set(), torch.get_num_threads(), request, _precision(request.q.dtype), *others)


def _name_the_bad_index(request: Request, new: NewTokens | None) -> NoReturn:
    if new is None:
        sequences(request)
    else:
        check_values(request, new)
    raise ValueError("the offsets, lengths or pages of the sequences changed during the call")


def _precision(dtype: torch.dtype) -> int:
    """The significant bits that a result must have. For fp32, PyTorch's matmul precision may lower them."""
    if dtype == torch.float32:
        # Since PyTorch 2.9 each device has a setting, and asking for the common one raises if they differ.
        matmul = getattr(torch.backends.mkldnn, "matmul", None)
        dtype = _AS_PRECISE_AS.get(matmul.fp32_precision if matmul else torch.get_float32_matmul_precision(), dtype)
    return extension.significant_bits(dtype)


def _exportable(stored: Tensor) -> Tensor:
    """Older releases of PyTorch cannot pass fp8 through DLPack."""
    return stored.view(torch.uint8) if stored.dtype == torch.float8_e4m3fn else stored


BACKEND = Cpu()
