"""FA4's real checks and compiler, under fake tensors."""

import subprocess
import sys

import pytest

ARCH = 90


@pytest.mark.parametrize(
    ("arch", "compiled", "served"),
    [
        (80, ["paged"], 96),
        (90, ["training", "paged"], 186),
        (100, ["varlen", "paged"], 175),
        (120, ["varlen"], 156),
    ],
)
def test_fa4_takes_every_call_that_the_table_accepts(arch, compiled, served):
    command = [sys.executable, "-W", "ignore", "-m", "tests.vendors.flash.fake_calls", str(arch), *compiled]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) == served
