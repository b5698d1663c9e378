import os
import sys

import pytest

from flash_attn_compat.integrations import alias, installation
from tests.support.programs import TOP_LEVEL


@pytest.fixture
def sandbox(monkeypatch):
    """Undoes `install()` in this process."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(alias, "_PATCHES", {})  # other tests need transformers as it is
    for name in "PYTHONPATH", installation.ENVIRONMENT_VARIABLE:
        monkeypatch.setenv(name, os.environ.get(name, ""))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in TOP_LEVEL]:
        del sys.modules[name]
