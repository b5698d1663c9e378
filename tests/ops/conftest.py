import pytest

from flash_attn_compat.ops import _blocks


@pytest.fixture(params=[1, 2**20], ids=["in blocks", "at once"])
def any_size(request, monkeypatch):
    """Small inputs also take the path of large ones."""
    monkeypatch.setattr(_blocks, "CPU_BLOCK", request.param)
