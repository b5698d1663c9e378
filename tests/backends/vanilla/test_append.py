"""The reference's append as it runs on CUDA, where it reads nothing on the host."""

import pytest
import torch

from flash_attn_compat._backends.vanilla import append
from tests.support.attention import CASES, run
from tests.support.strays import STRAYS, check_strays


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(append, "is_unchecked", lambda request: True)


@pytest.mark.parametrize("name", STRAYS)
def test_a_token_without_a_slot_is_dropped(name):
    check_strays(append.BACKEND, name)


@pytest.mark.parametrize("name", ["chunked-prefill-rotary", "chunked-prefill-leftpad", "decode-append"])
def test_sound_calls_are_unchanged(name):
    run(CASES[name], "vanilla", torch.float32)
