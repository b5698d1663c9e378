"""Operators, and dtypes of operators, that PyTorch has for CUDA and not for the CPU."""

from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .callers import Function, nothing
from .gpu import GPU
from .marks import settle
from .private import (
    aten_operator,
    aten_operators,
    before_backend,
    map_tensors,
    operators_without_kernel,
    out_arguments,
    override,
    tensors_in,
)

_HALVES = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)
_INTEGERS = dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), torch.float64)
# The dtypes that the CPU lacks, in every overload of these, and the ones that it computes in instead.
_WIDENED = {
    """
    avg_pool3d avg_pool3d_backward multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_backward
    multilabel_margin_loss_forward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward
    """: _HALVES,
    "histc": _INTEGERS,  # mixtures of experts count each expert's tokens with this
}
_MORE_KERNELS = ".batch_norm", "..pytorch.flash_operators", "..pytorch.biased_operators"  # each has a table like ours
_libraries: list[torch.library.Library] = []  # a library's kernels last as long as it does


def patch() -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    # Every allocation ends in one of these, also where "cuda" is given to `torch.ops` or inside TorchScript.
    for operator in aten_operators("empty.memory_format empty_strided"):
        override(library, operator, partial(_allocating, operator), "CUDA")
    if GPU.real.type != "cpu":
        return
    for names, wider in _WIDENED.items():
        for operator in (form for first in aten_operators(names) for form in _overloads(first)):
            before_backend(library, operator, partial(_widening, wider, operator))
    for name in operators_without_kernel("CPU") - {"_nested_get_jagged_dummy"}:  # PyTorch registers it on first use
        library.impl(name, partial(_run, name), "CPU")


def _allocating(operator: Any, /, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
    return settle(operator(*args, device=(place := GPU.place(device or "cuda")), **kwargs), place)


def _overloads(operator: Any) -> list[Any]:
    packet = operator.overloadpacket
    return [getattr(packet, name) for name in packet.overloads()]


def _widening(wider: dict[Any, Any], operator: Any, backend: Function, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not first.is_cpu or first.dtype not in wider:
        return backend(first, *args, **kwargs)
    if out_arguments(operator):
        return _through_the_plain_form(operator, first, *args, **kwargs)
    narrow, wide = first.dtype, wider[first.dtype]
    args, kwargs = map_tensors(lambda x: x.to(wide) if x.dtype == narrow else x, ((first, *args), kwargs))
    return map_tensors(lambda y: y.to(narrow) if y.dtype == wide else y, backend(*args, **kwargs))


def _run(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel(name)(*args, **kwargs)


@cache
def _kernel(name: str) -> Function:
    """Found on first use, because this file may be loading as part of the package's own import of torch."""
    operator = aten_operator(name)
    if out_arguments(operator):
        return partial(_through_the_plain_form, operator)
    if name.endswith("mm.dtype"):
        return partial(_with_out_dtype, operator.overloadpacket.default)
    for table in KERNELS, *(import_module(module, __package__).KERNELS for module in _MORE_KERNELS):
        if name in table:
            return table[name]
    if decomposition := import_module("torch._decomp").decomposition_table.get(operator):
        return decomposition
    raise NotImplementedError(
        f"PyTorch has no kernel of aten::{name} for dense tensors on the CPU, so it cannot be redirected. Turn off the "
        "feature that calls it."
    )


def _through_the_plain_form(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For an overload that writes to `out` arguments."""
    outs = [kwargs.pop(name) for name in out_arguments(operator)]
    wanted = [(x.name, x.type) for x in operator._schema.arguments if not x.is_out]
    plain = next(form for form in _overloads(operator) if [(x.name, x.type) for x in form._schema.arguments] == wanted)
    results = tensors_in(plain(*args, **kwargs))
    for out, result in zip(outs, results, strict=True):
        if out.dtype != result.dtype:
            raise RuntimeError(f"the out tensor of {operator} must have dtype {result.dtype}; got {out.dtype}")
    for out, result in zip(outs, results, strict=True):
        out.resize_(result.shape).copy_(result)
    return outs[0] if len(outs) == 1 else tuple(outs)


def _with_out_dtype(product: Function, *args: Any, **kwargs: Any) -> Tensor:
    *operands, out_dtype = args
    if operands[-1].dtype != operands[-2].dtype or out_dtype not in (
        operands[-1].dtype,
        _HALVES.get(operands[-1].dtype),
    ):
        raise RuntimeError(
            "the matrices must have one dtype, and out_dtype must be that, or float32 if they are in half precision; "
            f"got {operands[-2].dtype}, {operands[-1].dtype} and out_dtype={out_dtype}"
        )
    return product(*(x.to(out_dtype) for x in operands), **kwargs)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)


def _depthwise(x: Tensor, weight: Tensor, kernel_size: Any, *options: Any) -> Tensor:
    return _convolve(x, weight, *options, x.shape[1])  # type: ignore[call-arg]


def _pack_int4(pairs: Tensor, inner_k_tiles: int) -> Tensor:
    """The shape is CUDA's. The order of the values is known only to the product, and here it stays as it came."""
    return pairs.clone().view(torch.int32).view(len(pairs) // 8, -1, 32, inner_k_tiles // 2)


def _int4_product(x: Tensor, packed: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    pairs = packed.view(8 * len(packed), -1).view(torch.uint8)
    levels = torch.stack([pairs >> 4, pairs & 15], -1).view(len(pairs), -1, group_size)
    scales, zeros = scales_and_zeros.transpose(0, 1).split(1, -1)
    return F.linear(x, ((levels.to(x.dtype) - 8) * scales + zeros).flatten(1))


KERNELS: dict[str, Function] = {
    "_conv_depthwise2d": _depthwise,
    "conv_depthwise3d": _depthwise,
    "cudnn_convolution": lambda x, weight, padding, stride, dilation, groups, *tuning: _convolve(
        x, weight, None, stride, padding, dilation, groups
    ),
    "cudnn_convolution_transpose": lambda x, weight, padding, output_padding, stride, dilation, groups, *tuning: (
        torch.convolution(x, weight, None, stride, padding, dilation, True, output_padding, groups)
    ),
    "cudnn_convolution_relu": lambda *args: _convolve(*args).relu_(),
    "cudnn_convolution_add_relu": lambda x, weight, z, alpha, *options: (
        _convolve(x, weight, *options).add_(z, alpha=1 if alpha is None else alpha).relu_()
    ),
    "cudnn_grid_sampler": lambda x, grid: F.grid_sample(x, grid, align_corners=True),
    "cudnn_affine_grid_generator": lambda theta, *size: F.affine_grid(theta, list(size), align_corners=True),
    "_convert_weight_to_int4pack": _pack_int4,
    "_weight_int4pack_mm": _int4_product,
    "_masked_scale": lambda x, mask, scale: x * mask * scale,
    "record_stream": nothing,
}
