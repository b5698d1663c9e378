"""The first-use check, with the CPU in the part of untried hardware. tests/vendors/npu has it on a simulated NPU."""

from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.pytorch import attention as pytorch
from flash_attn_compat._backends.triton import attention as triton
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.dispatch import first_use
from flash_attn_compat._tools.diagnostics import attention_trials
from tests.support.attention import CASES, prepare
from tests.support.machines import machine


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(type(pytorch.BACKEND), "unproven", lambda self, facts: [self])
    monkeypatch.setattr(first_use, "_failures", {})
    monkeypatch.setattr(ATTENTION, "backends", (pytorch.BACKEND, ATTENTION.reference))
    ATTENTION.forget_plans()
    yield
    ATTENTION.forget_plans()


@pytest.mark.parametrize(("gpu", "checked"), [("MPS", True), ("B580", True), ("MI300", True), ("A100", False)])
def test_which_gpus_are_checked(gpu, checked):
    with machine(gpu) as found:
        for backend in pytorch.BACKEND, triton.BACKEND:
            assert list(backend.unproven(found.call())) == [backend] * checked


@pytest.mark.parametrize("name", ["decode-append", "decode-leftpad", "varlen-pages-16", "causal-fewer-queries"])
def test_a_right_kernel_passes_whatever_the_settings(untried, name):
    call, kwargs = prepare(replace(CASES[name], head_dim=16), torch.bfloat16, "cpu", CASES[name].differentiable)
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        fa.explain(call.fn, **kwargs, backend="torch")
    assert list(first_use._failures.values()) == [""] and torch.equal(state, torch.get_rng_state())


def skips_a_sequence(forward, kernel, request):
    result = forward(kernel, request)
    result.out[1:] = 0
    return result


def raises(forward, kernel, request):
    raise RuntimeError("no kernel\n  image")


@pytest.mark.parametrize(
    ("fault", "problem"),
    [(skips_a_sequence, "the output is wrong in 2 of 4 rows"), (raises, "RuntimeError: no kernel image")],
)
def test_a_wrong_kernel_declines_and_another_backend_serves(untried, monkeypatch, fault, problem):
    forward = pytorch.Kernel.forward
    monkeypatch.setattr(pytorch.Kernel, "forward", lambda *arguments: fault(forward, *arguments))
    v = torch.randn(3, 1, 2, 8)
    torch.testing.assert_close(fa.flash_attn_func(v, v, v), v)
    assert fa.explain(fa.flash_attn_func, v, v, v).declined["torch"] == [f"torch failed its first-use check: {problem}"]


def test_the_self_test_reports_a_failed_check(untried, monkeypatch):
    monkeypatch.setattr(pytorch.Kernel, "forward", lambda *arguments: raises(None, *arguments))
    with pytest.raises(RuntimeError, match="torch failed its first-use check"):
        list(attention_trials.measure("plain", "torch", torch.float32, torch.device("cpu")))


def test_a_lack_of_memory_is_no_verdict(untried, monkeypatch):
    def forward(kernel, request):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(pytorch.Kernel, "forward", forward)
    with pytest.raises(torch.OutOfMemoryError):
        fa.flash_attn_func(*torch.randn(3, 1, 1, 2, 8))
    assert not first_use._failures
