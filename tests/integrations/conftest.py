import os
import sys
from importlib.util import find_spec

import pytest

from flash_attn_compat._integrations import alias, installation, options
from flash_attn_compat._integrations.after_import import _Watcher
from flash_attn_compat._integrations.pip.placeholder import IN_BUILDS
from tests.support.programs import TOP_LEVEL


@pytest.fixture
def sandbox(monkeypatch):
    """Undoes `install()` in this process."""
    if find_spec("flash_attn"):
        pytest.skip("this assumes that flash-attn is missing")
    monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if not isinstance(finder, _Watcher)])
    # Other tests need transformers as it is.
    monkeypatch.setattr(alias, "serve_transformers", lambda *generations: None)
    monkeypatch.setattr(installation, "hint_on_crash", lambda: None)
    for name in "PYTHONPATH", options.ENVIRONMENT_VARIABLE, IN_BUILDS:
        monkeypatch.setenv(name, os.environ.get(name, ""))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in TOP_LEVEL]:
        del sys.modules[name]
