"""Timing `fn(*inputs, **kwinputs)` with `torch.utils.benchmark`. Each timing returns (Timer, Measurement).

`amp` runs it under autocast to `amp_dtype`. `grad` is the output's gradient, random by default.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.benchmark import Measurement, Timer

from .._core.mirror.left_out import left_out

__all__ = ["benchmark_all", "benchmark_backward", "benchmark_combined", "benchmark_forward", "benchmark_fwd_bwd"]

Timing = tuple[Timer, Measurement]


def benchmark_forward(
    fn: Callable,
    *inputs: Any,
    repeats: int = 10,
    desc: str = "",
    verbose: bool = True,
    amp: bool = False,
    amp_dtype: torch.dtype = torch.float16,
    **kwinputs: Any,
) -> Timing:
    return _time(_forward(fn, inputs, kwinputs, amp, amp_dtype), repeats, f"{desc} - Forward pass", verbose)


def benchmark_backward(
    fn: Callable,
    *inputs: Any,
    grad: Tensor | None = None,
    repeats: int = 10,
    desc: str = "",
    verbose: bool = True,
    amp: bool = False,
    amp_dtype: torch.dtype = torch.float16,
    **kwinputs: Any,
) -> Timing:
    out = _forward(fn, inputs, kwinputs, amp, amp_dtype)()
    return _time(_backward(lambda: out, inputs, grad), repeats, f"{desc} - Backward pass", verbose)


def benchmark_combined(
    fn: Callable,
    *inputs: Any,
    grad: Tensor | None = None,
    repeats: int = 10,
    desc: str = "",
    verbose: bool = True,
    amp: bool = False,
    amp_dtype: torch.dtype = torch.float16,
    **kwinputs: Any,
) -> Timing:
    step = _backward(_forward(fn, inputs, kwinputs, amp, amp_dtype), inputs, grad)
    return _time(step, repeats, f"{desc} - Forward + Backward pass", verbose)


def benchmark_fwd_bwd(fn: Callable, *inputs: Any, grad: Tensor | None = None, **options: Any) -> tuple[Timing, Timing]:
    return benchmark_forward(fn, *inputs, **options), benchmark_backward(fn, *inputs, grad=grad, **options)


def benchmark_all(fn: Callable, *inputs: Any, grad: Tensor | None = None, **options: Any) -> tuple[Timing, ...]:
    apart = benchmark_fwd_bwd(fn, *inputs, grad=grad, **options)
    return *apart, benchmark_combined(fn, *inputs, grad=grad, **options)


pytorch_profiler = left_out("pytorch_profiler", "it profiles CUDA kernels; use torch.profiler")
benchmark_memory = left_out("benchmark_memory", "it reads CUDA's allocator; use torch.profiler with profile_memory")


def _forward(fn: Callable, inputs: tuple, kwinputs: dict, amp: bool, amp_dtype: torch.dtype) -> Callable[[], Tensor]:
    device = next((x.device.type for x in (*inputs, *kwinputs.values()) if isinstance(x, Tensor)), "cpu")

    def forward() -> Tensor:
        with torch.autocast(device, amp_dtype, enabled=amp):
            out = fn(*inputs, **kwinputs)
        return out[0] if isinstance(out, tuple) else out

    return forward


def _backward(forward: Callable[[], Tensor], inputs: tuple, grad: Tensor | None) -> Callable[[], None]:
    out = forward()
    if grad is not None and grad.shape != out.shape:
        raise ValueError(f"grad has shape {tuple(grad.shape)}; it must be the output's, {tuple(out.shape)}")
    gradient = torch.randn_like(out) if grad is None else grad

    def backward() -> None:
        for x in inputs:
            if isinstance(x, Tensor):
                x.grad = None  # so that accumulating is not timed
        forward().backward(gradient, retain_graph=True)

    return backward


def _time(step: Callable, repeats: int, title: str, verbose: bool) -> Timing:
    timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
    measurement = timer.timeit(repeats)
    if verbose:
        print(title, measurement, sep="\n")
    return timer, measurement
