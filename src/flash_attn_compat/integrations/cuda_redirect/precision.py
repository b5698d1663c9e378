"""Autocast and gradient scaling on the real device."""

from typing import Any

import torch

from .callers import Function, wrap
from .gpu import GPU, converting, names_cuda

# CUDA's autocast runs these in fp32 and the CPU's does not, so that fp16 would overflow here where it does not there.
_IN_FP32 = """
    acos asin cosh cumprod cumsum erfinv exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax.int logsumexp
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal rsqrt sinh softmax.int softplus sum sum.dim_IntList tan
"""
_libraries: list[torch.library.Library] = []  # a library's kernels last as long as it does


def patch() -> None:
    wrap(torch.autocast, "__init__", _init)
    wrap(torch.autocast, "__enter__", _enter)
    wrap(torch.autocast, "__exit__", _exit)
    wrap(torch.GradScaler, "__init__", _scaler)
    for name in "custom_fwd", "custom_bwd":
        wrap(torch.amp, name, converting(GPU.kind, "device_type"))
    if GPU.real.type == "cpu":
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        for name in _IN_FP32.split():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(operator, _in_fp32(operator), "AutocastCPU")


def _init(real: Function) -> Function:
    def init(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
        if names_cuda(device_type):
            dtype = dtype or torch.get_autocast_dtype("cuda")
        # Only CUDA's class accepts float32, to cast half-precision operands up, but the kernels can do it anywhere.
        real(self, GPU.kind(device_type), torch.float16 if dtype == torch.float32 else dtype, enabled, cache_enabled)
        self.fast_dtype = dtype or self.fast_dtype

    return init


def _enter(real: Function) -> Function:
    """CUDA's state follows the real device's, since that is what `is_autocast_enabled()` and its kin report."""

    def enter(self: Any) -> Any:
        self.cuda_state = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        result = real(self)
        if self.device == GPU.real.type:
            _set_cuda_state(torch.is_autocast_enabled(self.device), self.fast_dtype)
        return result

    return enter


def _exit(real: Function) -> Function:
    def leave(self: Any, *error: Any) -> Any:
        _set_cuda_state(*self.cuda_state)
        return real(self, *error)

    return leave


def _set_cuda_state(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype)


def _scaler(real: Function) -> Function:
    return lambda self, device="cuda", *args, **kwargs: real(self, GPU.kind(str(device)), *args, **kwargs)


def _in_fp32(operator: Function) -> Function:
    def widened(x: Any) -> Any:
        return x.float() if isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x

    def kernel(*args: Any, **kwargs: Any) -> Any:
        torch.set_autocast_enabled("cpu", False)
        try:
            return operator(*map(widened, args), **kwargs)
        finally:
            torch.set_autocast_enabled("cpu", True)

    return kernel
