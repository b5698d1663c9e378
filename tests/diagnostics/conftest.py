import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import flash_attn_compat
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._tools import cli


class Run(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    def run(*argv):
        try:
            code = cli.main([str(word) for word in argv])
        except SystemExit as stop:
            code = stop.code
        return Run(code, *capsys.readouterr())

    return run


@pytest.fixture
def python():
    def run(*argv, **environment):
        source = str(Path(flash_attn_compat.__file__).parents[1])
        environment = {**os.environ, "PYTHONPATH": source, **environment}
        done = subprocess.run([sys.executable, *argv], env=environment, capture_output=True, text=True)
        return Run(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def break_vanilla(monkeypatch):
    """Change the request before the vanilla backend sees it, or its result afterwards."""

    def install(before=lambda request: request, after=lambda result: None):
        backend = ATTENTION.reference
        forward = backend.forward

        def broken(request):
            result = forward(before(request))
            after(result)
            return result

        monkeypatch.setattr(backend, "forward", broken)

    return install
