import pytest

from flash_attn_compat._core.attention.op import ATTENTION
from tests.vendors.tilelang.on_cpu import OnCpu


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(ATTENTION, "backends", (OnCpu(), ATTENTION.reference))
    ATTENTION.forget_plans()
    yield
    ATTENTION.forget_plans()
