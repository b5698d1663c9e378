"""The conformance suite on each backend of each real accelerator present. Without one, all of it is skipped."""

import pytest
import torch

from flash_attn_compat.core.attention.op import ATTENTION
from flash_attn_compat.diagnostics.machine import devices
from tests.support.attention import CASES, random_case, run

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
ROUTES = [
    pytest.param(device, backend.name, id=f"{device}-{backend.name}")
    for device in devices()
    for backend in ATTENTION.backends
    if device.type != "cpu" and backend.serves(device.type) and not backend.unavailable()
]
if not ROUTES:
    pytest.skip("no accelerator is present", allow_module_level=True)


# Some kernels serve a call only without its LSE and its gradients.
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("device", "backend"), ROUTES)
def test_cases(device, backend, name, dtype, training):
    run(CASES[name], backend, dtype, device, backward=training, lse=training)


@pytest.mark.parametrize("seed", range(90))
@pytest.mark.parametrize(("device", "backend"), ROUTES)
def test_random_calls(device, backend, seed):
    run(random_case(seed), backend, DTYPES[seed % 3], device, backward=seed % 2 == 0, lse=seed % 2 == 0)
