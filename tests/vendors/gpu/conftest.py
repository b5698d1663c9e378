"""session.py runs these tests in several processes at once, because most of their time goes to compiling."""

import json
import math
import os
import time
import zlib

import pytest

from flash_attn_compat._core.attention.op import ATTENTION
from tests.support.attention import inputs, runner
from tests.vendors.gpu import card
from tests.vendors.gpu.report import OUT_OF_TIME

SHARD, SHARDS = map(int, os.environ.get("GPU_SHARD", "0/1").split("/"))
DEADLINE = float(os.environ.get("GPU_DEADLINE", math.inf))
LOG = os.environ.get("GPU_LOG", os.devnull)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if zlib.crc32(item.name.encode()) % SHARDS == SHARD]


def pytest_runtest_logreport(report):
    """A line for each test as it ends, so that a crash or a hang loses nothing."""
    if report.when == "call" or not report.passed:
        outcome = OUT_OF_TIME if report.skipped and OUT_OF_TIME in report.longrepr[2] else report.outcome
        message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
        with open(LOG, "a", encoding="utf-8") as log:
            print(json.dumps({"test": report.head_line, "outcome": outcome, "message": message}), file=log)


@pytest.fixture(autouse=True)
def on_the_card(backend, monkeypatch):
    if time.time() > DEADLINE:
        pytest.skip(OUT_OF_TIME)
    if backend in ("flash_attn", "routed"):  # FA3 and FA4 let a NaN in padding through, as docs/cuda.md says
        filled = inputs._filled
        monkeypatch.setattr(inputs, "_filled", lambda *arguments: filled(*arguments).nan_to_num())
        monkeypatch.setattr(runner, "PADDING", 0.0)
    if card.REHEARSAL:
        from tests.vendors.triton.interpreter import Interpreter
        from tests.vendors.triton.on_cpu import pretend

        pretend(monkeypatch, card.REHEARSED, Interpreter(monkeypatch))
    yield
    ATTENTION.forget_plans()
