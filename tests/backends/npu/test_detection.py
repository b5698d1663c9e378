"""Detecting the Ascend stack. The rest needs torch_npu's wheel, and is in tests/vendors/npu."""

import sys
from types import SimpleNamespace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.npu import vendor
from flash_attn_compat._backends.npu.attention import BACKEND
from flash_attn_compat._backends.npu.delta_rule import BACKEND as LINEAR_BACKEND


@pytest.fixture(autouse=True)
def _detect_afresh():
    vendor.stack.cache_clear()
    yield
    vendor.stack.cache_clear()


def pretend(monkeypatch, soc, available=True, **utils):
    npu = SimpleNamespace(is_available=lambda: available, get_device_name=lambda: soc, utils=SimpleNamespace(**utils))
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))


@pytest.mark.parametrize(
    ("soc", "chip"),
    [("Ascend910B3", "910B"), ("Ascend910B2C", "910B"), ("Ascend910_9391", "A3"), ("Ascend950PR_9599", "950"),
     ("Ascend310P3", "310P")],
)  # fmt: skip
def test_chips(monkeypatch, soc, chip):
    pretend(monkeypatch, soc, get_cann_version=lambda: "8.3.RC1")
    assert vendor.stack() == (None, chip, (8, 3))
    assert BACKEND.details() == [f"Ascend {chip}, CANN 8.3"]


def test_a_release_that_cannot_name_its_cann(monkeypatch):
    pretend(monkeypatch, "Ascend910B3")
    assert vendor.stack() == (None, "910B", ())


@pytest.mark.parametrize("soc", ["Ascend310B4", "Ascend910A", "Ascend910B", "Ascend910ProB"])
def test_older_chips_are_named(monkeypatch, soc):
    pretend(monkeypatch, soc)
    assert BACKEND.unavailable().startswith(f"{soc} lacks the fused operators")


def test_no_device(monkeypatch):
    pretend(monkeypatch, "", available=False)
    assert BACKEND.unavailable() == "torch_npu finds no Ascend device"


def test_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert "pip install torch-npu" in BACKEND.unavailable()


@pytest.mark.parametrize("failure", ["raise OSError('libhccl.so is missing')", "import libhccl"])
def test_a_broken_install_is_reported_and_breaks_nothing_else(monkeypatch, tmp_path, failure):
    (tmp_path / "torch_npu.py").write_text(failure)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    for backend in BACKEND, LINEAR_BACKEND:
        assert "torch_npu failed to load" in backend.unavailable() and "libhccl" in backend.unavailable()
    v = torch.randn(1, 1, 2, 8)
    torch.testing.assert_close(fa.flash_attn_func(v, v, v), v)
