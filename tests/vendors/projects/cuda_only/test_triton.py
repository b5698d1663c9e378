"""A program's own Triton kernels, in the interpreter."""

import sys
import time
from importlib import import_module
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import rsqrt

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@triton.autotune([triton.Config({"BLOCK": size}, num_warps=4) for size in (16, 32)], key=["n"])
@triton.jit
def gate(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(x_ptr + at, at < n), tl.load(y_ptr + at, at < n)
    tl.store(out_ptr + at, tl.where(x > y, x * y, -x + 0.5), at < n)


@triton.jit
def reduced_product(x_ptr, y_ptr, out_ptr):
    at = tl.arange(0, 16)
    x, y = (tl.load(x_ptr + 16 * at[:, None] + at), tl.load(y_ptr + 16 * at[:, None] + at))
    tl.store(out_ptr + at, tl.max(tl.dot(x, y), 1) + tl.sum(x, 1) + tl.max(y, 1) + tl.sum(tl.cumsum(y, 1), 1))


def gated(x, y):
    out = torch.empty_like(x)
    with torch.cuda.device(x.device):
        gate[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel())
    return out


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_autotuned_kernel(dtype):
    x, y = torch.randn(2, 50, dtype=dtype, device=triton.runtime.driver.active.get_active_torch_device())
    assert x.is_cuda
    torch.testing.assert_close(gated(x, y), torch.where(x > y, x * y, 0.5 - x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_and_reductions(dtype):
    x, y = torch.randint(-2, 3, (2, 16, 16), device="cuda").float()  # exact in every dtype
    out = torch.empty(16, device="cuda")
    reduced_product[(1,)](x.to(dtype), y.to(dtype), out)
    assert torch.equal(out, (x @ y).amax(1) + x.sum(1) + y.amax(1) + y.cumsum(1).sum(1))


@triton.jit
def from_libdevice(x_ptr, out_ptr):
    at = tl.arange(0, 8)
    x = tl.load(x_ptr + at)
    tl.store(out_ptr + at, libdevice.tanh(x))
    tl.store(out_ptr + 8 + at, libdevice.round(x))
    tl.store(out_ptr + 16, rsqrt(tl.max(x, 0)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_libdevice(dtype):
    x = torch.tensor([-2.5, -0.5, -0.25, 0, 0.5, 1.25, 2.5, 4], dtype=dtype, device="cuda")
    out = x.new_empty(17)
    from_libdevice[(1,)](x, out)
    torch.testing.assert_close(out, torch.cat([x.tanh(), x.new_tensor([-3, -1, 0, 0, 1, 1, 3, 4, 0.5])]))


def test_flash_linear_attention_gets_its_softplus_without_assembly(tmp_path, monkeypatch):
    (folder := tmp_path / "fla/ops/utils").mkdir(parents=True)
    (folder / "softplus.py").write_text("softplus, softplus_triton = 'PTX', 'portable'")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        assert import_module("fla.ops.utils.softplus").softplus == "portable"


@triton.jit
def scaled(x_ptr, out_ptr, factor):
    at = tl.arange(0, 2)
    if factor > 0:
        tl.store(out_ptr + at, tl.load(x_ptr + at) * factor + libdevice.sqrt(factor.to(tl.float32)))


def test_a_float_argument_is_an_fp32_tensor():
    x, out = torch.tensor([1, 6e4], dtype=torch.float16, device="cuda"), torch.empty(2, device="cuda")
    scaled[(1,)](x, out, 4.0)
    assert out.tolist() == [6, 240002]


@triton.jit
def counted(out_ptr, n):
    for row in range(n):
        for column in tl.range(2):
            for step in tl.static_range(1, 2):
                tl.store(out_ptr + (2 * row).to(tl.int64) + column.to(tl.int64) + tl.arange(0, step), 10 * row + column)


def test_a_loop_counts_with_a_tensor():
    out = torch.empty(2, 2, dtype=torch.int32, device="cuda")
    counted[(1,)](out, 2)
    assert out.tolist() == [[0, 1], [10, 11]]


def test_the_driver_describes_the_same_gpu_as_pytorch():
    driver, gpu = triton.runtime.driver.active.utils.get_device_properties(0), torch.cuda.get_device_properties(0)
    assert driver["multiprocessor_count"] == gpu.multi_processor_count
    assert driver["max_shared_mem"] == gpu.shared_memory_per_block_optin


def test_do_bench_measures_wall_time():
    assert triton.testing.do_bench(lambda: time.sleep(0.002), warmup=1, rep=5, return_mode="min") >= 2
    x = torch.randn(50, device="cuda")
    assert triton.testing.do_bench_cudagraph(lambda: gated(x, x), rep=1) > 0


def test_a_kernel_inside_a_cuda_graph():
    (x, y), graph = torch.randn(2, 50, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gated(x + 1, y) * 2
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, gated(x + 1, y) * 2)


def test_a_kernel_inside_compiled_code():
    x, y = torch.randn(2, 50, device="cuda")
    compiled = torch.compile(lambda x, y: gated(x + 1, y) * 2, backend="aot_eager")
    torch.testing.assert_close(compiled(x, y), gated(x + 1, y) * 2)
