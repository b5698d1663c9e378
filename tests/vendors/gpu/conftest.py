"""session.py runs these tests in several processes at once, because most of their time goes to compiling."""

import json
import math
import os
import time
import zlib

import pytest

from tests.vendors.gpu import card
from tests.vendors.gpu.report import CRASHED, OUT_OF_TIME, read_log

SHARD, SHARDS = map(int, os.environ.get("GPU_SHARD", "0/1").split("/"))
DEADLINE = float(os.environ.get("GPU_DEADLINE", math.inf))
LOG = os.environ.get("GPU_LOG", os.devnull)


def pytest_collection_modifyitems(items):
    """A process that takes over from one that crashed leaves out the tests in its log."""
    done = {record["test"] for record in read_log(LOG)}
    items[:] = [item for item in items if zlib.crc32(item.name.encode()) % SHARDS == SHARD and item.name not in done]


def log(test, outcome, message):
    with open(LOG, "a", encoding="utf-8") as file:
        print(json.dumps({"test": test, "outcome": outcome, "message": message}), file=file)


def pytest_runtest_logreport(report):
    """A line for each test as it ends, so that a crash or a hang loses nothing."""
    if report.when == "call" or not report.passed:
        outcome = OUT_OF_TIME if report.skipped and OUT_OF_TIME in report.longrepr[2] else report.outcome
        message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
        log(report.head_line, outcome, message)
    if report.failed and not card.is_usable():
        pytest.exit("an illegal access has ended this process's use of the GPU", CRASHED)


@pytest.fixture(autouse=True)
def on_the_card(request, monkeypatch):
    if time.time() > DEADLINE:
        pytest.skip(OUT_OF_TIME)
    log(request.node.name, "failed", "the process ended during this test")  # unless a later line says otherwise
    if card.REHEARSAL:
        from tests.vendors.triton.interpreter import Interpreter
        from tests.vendors.triton.on_cpu import pretend

        pretend(monkeypatch, card.REHEARSED, Interpreter(monkeypatch))
