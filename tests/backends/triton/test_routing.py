"""What the triton backend does before any kernel. None of it needs Triton."""

import sys
from types import SimpleNamespace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.triton import attention, toolchain
from flash_attn_compat._backends.triton.toolchain import Gpu
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.attention.request import Request


def declines(monkeypatch, arch="sm_80", shape=(2, 8, 4, 64), dtype=torch.bfloat16, **fields):
    monkeypatch.setattr(toolchain, "gpu", lambda device: Gpu(arch, 100))
    x = torch.empty(shape, dtype=dtype, device="meta")
    return "; ".join(attention.BACKEND.declines(ATTENTION.facts(Request.of(x, x, x, **fields))))


@pytest.mark.parametrize(
    "arch", ["sm_80", "sm_89", "sm_100", "sm_121", "gfx90a", "gfx950", "gfx1100", "gfx1201", "xpu"]
)
def test_it_serves_gpus_with_matrix_units(arch, monkeypatch):
    assert not declines(monkeypatch, arch, (2, 8, 4, 512), softcap=1.0, needs_grad=True, deterministic=True)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"arch": "sm_75"}, "the GPU is sm_75"),
        ({"arch": "gfx1030"}, "the GPU is gfx1030"),
        ({"shape": (2, 8, 4, 576)}, "at most 512"),
        ({"shape": (2, 8, 4, 320), "dtype": torch.float32}, "at most 256"),
        ({"shape": (1, 2**24, 64, 8)}, "queries times heads"),
        ({"shape": (2**20, 1, 4, 8)}, "sequences times key heads"),
        ({"shape": (1, 2**16, 4, 8), "block_indices": torch.ones(1, 2**16, 1, 1), "block_k": 1}, "flags"),
    ],
)
def test_it_says_why_it_declines(call, reason, monkeypatch):
    assert reason in declines(monkeypatch, **call)


@pytest.mark.parametrize(
    ("device", "hip", "expected"),
    [("cuda", None, Gpu("sm_94", 304)), ("cuda", "7.0", Gpu("gfx942", 304)), ("xpu", None, Gpu("xpu", 20))],
)
def test_the_gpu_is_named_by_its_vendor(device, hip, expected, monkeypatch):
    properties = SimpleNamespace(
        major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304, gpu_subslice_count=20
    )
    monkeypatch.setattr(getattr(torch, device), "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert toolchain.gpu.__wrapped__(torch.device(device)) == expected


def fake_triton(version, error=None):
    def get_current_target():
        if error:
            raise error

    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=get_current_target))
    return SimpleNamespace(__version__=version, runtime=SimpleNamespace(driver=driver))


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (None, "pip install triton"),
        (fake_triton("3.2.0"), "3.2.0 is installed"),
        (fake_triton("3.9.0", RuntimeError("Failed to find C compiler")), "Failed to find C compiler"),
        (fake_triton("3.6.0+git1a2b"), "None"),
    ],
)
def test_a_triton_that_cannot_run_is_found_before_any_call(module, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", module)
    assert reason in str(toolchain.missing.__wrapped__())


def test_a_call_on_the_cpu_does_not_look_for_triton(monkeypatch):
    monkeypatch.setattr(toolchain, "missing", lambda: pytest.fail("it looked"))
    x = torch.zeros(1, 2, 1, 8)
    assert "it runs on cuda and xpu" in fa.explain(fa.flash_attn_func, x, x, x).declined["triton"][0]
