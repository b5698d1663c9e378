"""FA4's real checks and compiler, under fake tensors."""

import os
import subprocess
import sys

import pytest

ARCH = 90


@pytest.mark.parametrize(
    ("arch", "compiled"), [(80, ["paged"]), (90, ["training", "paged"]), (100, ["paged", "varlen"]), (120, ["varlen"])]
)
def test_fa4_takes_every_call_that_the_table_accepts(arch, compiled):
    if not os.environ.get("EVERYTHING"):  # compiling is slow
        compiled = compiled[-1:] if arch in (90, 100) else []
    command = [sys.executable, "-W", "ignore", "-m", "tests.vendors.flash.fake_calls", str(arch), *compiled]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
