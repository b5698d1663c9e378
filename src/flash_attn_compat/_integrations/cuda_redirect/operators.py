"""Operators, and dtypes of operators, that PyTorch has for CUDA and not for the CPU."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .callers import Function
from .gpu import GPU
from .private import aten_operators, before_backend, has_kernel

_HALVES = (torch.float16, torch.bfloat16)
_WITHOUT_HALVES = """
    avg_pool3d avg_pool3d_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward
"""
# By the module that has their kernels.
_ATTENTION = {
    "attention": """
        _flash_attention_forward _flash_attention_forward_no_dropout_inplace _flash_attention_backward
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    """,
    "biased_attention": """
        _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    """,
}
_libraries: list[torch.library.Library] = []  # a library's kernels last as long as it does


def patch() -> None:
    if GPU.real.type != "cpu":
        return
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for operator in aten_operators(_WITHOUT_HALVES):
        before_backend(library, operator, _through(torch.float32, lambda dtype: dtype in _HALVES))
    # Mixtures of experts count each expert's tokens with this.
    for operator in aten_operators("histc"):
        before_backend(library, operator, _through(torch.float64, lambda dtype: not dtype.is_floating_point))
    for operator in aten_operators("mm.dtype bmm.dtype addmm.dtype baddbmm.dtype"):
        if not has_kernel(operator, "CPU"):
            library.impl(operator, _with_out_dtype(operator.overloadpacket.default), "CPU")
    for module, name in ((module, name) for module, names in _ATTENTION.items() for name in names.split()):
        for operator in aten_operators(name):
            if not has_kernel(operator, "CPU"):
                library.impl(operator, _kernel_in(module, name), "CPU")


def _kernel_in(module: str, name: str) -> Function:
    """Imported on first use, because this file may be loading as part of the package's own import of torch."""
    return lambda *args, **kwargs: import_module(f".{module}", __package__).KERNELS[name](*args, **kwargs)


def _through(wide: torch.dtype, is_lacking: Function) -> Function:
    """Computes in `wide` if the first argument's dtype is lacking, and returns that dtype."""

    def kernel(backend: Function, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not first.is_cpu or not is_lacking(first.dtype):
            return backend(first, *args, **kwargs)
        return backend(*(x.to(wide) if isinstance(x, Tensor) else x for x in (first, *args)), **kwargs).to(first.dtype)

    return kernel


def _with_out_dtype(product: Function) -> Function:
    return lambda *args, **kwargs: product(*(x.to(args[-1]) for x in args[:-1]), **kwargs)
