import pytest

from flash_attn_compat import backends
from flash_attn_compat.backends import tilelang
from flash_attn_compat.core.attention.plans import forget_plans
from tests.vendors.tilelang.on_cpu import OnCpu


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(tilelang, "BACKEND", OnCpu())
    backends.load_all.cache_clear()
    forget_plans()
    yield
    backends.load_all.cache_clear()
    forget_plans()
