import os

import pytest

from tests.vendors.vllm import engines  # noqa: F401  It sets vLLM's environment.


@pytest.fixture(scope="session", autouse=True)
def _no_earlier_graphs(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm"))
