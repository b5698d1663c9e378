"""What Triton's interpreter lacks for a program's own kernels: bfloat16, libdevice, autotuning and a driver."""

import ast
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import Autotuner, driver, interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from .callers import Function, nothing, on_import, wrap
from .gpu import GPU
from .graphs import captured

_LIBDEVICE: dict[str, Function] = {
    "erf": torch.erf, "exp fast_expf": torch.exp, "exp2": torch.exp2, "expm1": torch.expm1, "log fast_logf": torch.log,
    "log1p": torch.log1p, "log2 fast_log2f": torch.log2, "rsqrt": torch.rsqrt, "sqrt": torch.sqrt,
    "tanh fast_tanhf": torch.tanh, "rint nearbyint": torch.round,
    "round": lambda x: x.trunc() + (2 * x.frac().nan_to_num()).trunc(),  # halves go away from zero
}  # fmt: skip


def patch() -> None:
    # NumPy has no bfloat16, so the interpreter would add and multiply the bit patterns as integers.
    for name in "binary_op", "unary_op", "ternary_op", "create_fma", "create_dot", "create_rsqrt":
        wrap(InterpreterBuilder, name, _through_fp32)
    for name in "cast_impl", "create_fp_to_fp":
        wrap(InterpreterBuilder, name, _cast)
    InterpreterBuilder.get_bf16 = lambda builder, value: _narrowed(np.array([value]))  # Triton 3.7 has none
    for operations in ReduceOps, ScanOps:
        wrap(operations, "apply_impl", _reducing_in_fp32)
    wrap(interpreter, "_implicit_cvt", _floats_as_tensors)
    interpreter.ASTTransformer.visit_For = _counter_as_tensor
    for names, function in _LIBDEVICE.items():
        for module in libdevice, cuda_libdevice:
            vars(module).update(dict.fromkeys(names.split(), _elementwise(function)))
    on_import("fla.ops.utils.softplus", _without_assembly)
    wrap(InterpretedFunction, "run", _announced)
    # torch.compile would trace the interpreter itself.
    # The public function imports dynamo at once, and Triton's import may itself be part of dynamo's.
    wrap(InterpretedFunction, "run", getattr(torch, "_disable_dynamo", torch.compiler.disable))
    wrap(InterpretedFunction, "run", captured)
    # There is nothing to time, and every configuration gives the same result.
    wrap(Autotuner, "prune_configs", lambda real: lambda self, kwargs: real(self, kwargs)[:1])
    wrap(Autotuner, "_bench", lambda real: lambda self, *args, **kwargs: [0.0] * 3)
    major, minor = GPU.capability
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
            get_current_device=lambda: GPU.current,
            get_active_torch_device=lambda: GPU.shown(GPU.real),
            get_device_interface=lambda: torch.cuda,
            utils=SimpleNamespace(get_device_properties=_properties),
            get_benchmarker=lambda: None,
            # `triton.testing.do_bench` flushes the GPU's L2 cache with these.
            get_empty_cache_for_benchmark=nothing,
            clear_cache=nothing,
        )
    )


def _announced(real: Function) -> Function:
    is_first = True

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        if is_first and not kwargs.get("warmup"):
            is_first = False
            print(
                f"flash_attn_compat: the program's Triton kernels, such as {kernel.fn.__name__}, run in Triton's "
                "interpreter, which is very slow. If an option turns fused or custom kernels off, use it.",
                file=sys.stderr,
            )
        return real(kernel, *args, **kwargs)

    return run


def _floats_as_tensors(real: Function) -> Function:
    """A compiled kernel gets a float argument as an fp32 tensor, where the interpreter leaves it a Python float."""

    def convert(argument: Any) -> Any:
        if isinstance(argument, float):
            return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
        return real(argument)

    return convert


def _counter_as_tensor(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
    """A compiled loop over `range` counts with a tensor. The interpreter makes a tensor of whatever is assigned."""
    over = ast.unparse(getattr(loop.iter, "func", loop.iter))
    if over.rpartition(".")[2] == "range" and isinstance(loop.target, ast.Name):
        assignment = ast.Assign([ast.Name(loop.target.id, ast.Store())], ast.Name(loop.target.id, ast.Load()))
        loop.body.insert(0, ast.fix_missing_locations(ast.copy_location(assignment, loop)))
    return transformer.generic_visit(loop)


def _properties(index: int) -> dict[str, int]:
    """Kernels choose their tiles by these. They agree with what `torch.cuda` reports."""
    sizes = {"max_shared_mem": 163 * 2**10, "max_num_regs": 2**16, "warpSize": 32}
    return {"multiprocessor_count": torch.get_num_threads(), **sizes}


def _without_assembly(softplus: Any) -> None:
    """The interpreter cannot run PTX, so flash-linear-attention gets the versions that it has for other GPUs."""
    for name in "softplus", "softplus2":
        if portable := getattr(softplus, f"{name}_triton", None):
            setattr(softplus, name, portable)


def _elementwise(function: Function) -> Function:
    @_through_fp32
    def compute(builder: None, x: Any) -> Any:
        return TensorHandle(function(torch.from_numpy(np.array(x.data))).numpy(), x.dtype.scalar)

    return lambda x: tl.tensor(compute(None, x.handle), x.type)


def _is_bf16(x: Any) -> bool:
    return isinstance(x, TensorHandle) and x.dtype.scalar == tl.bfloat16


def _widened(x: Any) -> Any:
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if _is_bf16(x) else x


def _narrowed(values: np.ndarray) -> Any:
    bits = torch.from_numpy(np.array(values, np.float32)).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


def _through_fp32(real: Function) -> Function:
    def compute(builder: Any, *args: Any) -> Any:
        result = real(builder, *map(_widened, args))
        last = [x for x in args if isinstance(x, TensorHandle)][-1]  # which has the result's type, unless it is a mask
        return _narrowed(result.data) if _is_bf16(last) and result.data.dtype.kind == "f" else result

    return compute


def _reducing_in_fp32(real: Function) -> Function:
    def reduce(operation: Any, tensors: tuple[Any, ...]) -> Any:
        if not any(x.dtype == tl.bfloat16 for x in tensors):
            return real(operation, tensors)
        results = real(operation, tuple(x.to(tl.float32) if x.dtype == tl.bfloat16 else x for x in tensors))
        results = results if isinstance(results, list | tuple) else [results]
        return [result.to(x.dtype) for result, x in zip(results, tensors, strict=True)]

    return reduce


def _cast(real: Function) -> Function:
    def cast(builder: Any, source: Any, kind: Any, *rounding: Any) -> Any:
        if kind.scalar == tl.bfloat16 and not source.dtype.scalar.is_fp8():
            return _narrowed(_widened(source).data)
        return real(builder, _widened(source), kind, *rounding)

    return cast
