import sys

import pytest

import flash_attn_compat
from flash_attn_compat._core.append.op import APPEND
from flash_attn_compat._core.dispatch import op
from flash_attn_compat._integrations.alias.finder import Finder

UNDER_THE_ALIAS = any(isinstance(finder, Finder) for finder in sys.meta_path)  # as tests/vendors/frameworks runs these


@pytest.fixture(params=["flash_attn_compat", *["flash_attention_2"] * UNDER_THE_ALIAS])
def implementation(request):
    flash_attn_compat.register_transformers()
    return request.param


@pytest.fixture
def calls(monkeypatch):
    """The requests that reach a backend."""
    seen = []

    def record(operator, plan, request):
        if operator is not APPEND:
            seen.append(request)
        return plan.kernel.forward(request)

    monkeypatch.setattr(op, "interceptors", [record])
    return seen
