"""The conformance suite on each backend of each real accelerator present. Without one, all of it is skipped."""

import pytest
import torch

from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._tools.diagnostics.machine import devices
from tests.support.attention import CASES, random_case, run
from tests.support.attention.limits import within_limits

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
ROUTES = [
    pytest.param(device, backend.name, id=f"{device}-{backend.name}")
    for device in devices()
    for backend in ATTENTION.backends
    if device.type != "cpu" and backend.serves(device.type) and not backend.unavailable()
]
if not ROUTES:
    pytest.skip("no accelerator is present", allow_module_level=True)


# What a backend that is present must take in fp16, so that declining everything does not pass.
ESSENTIAL = {"tilelang": {"indices-plain", "mask-causal", "mask-varlen"}}
EVERYDAY = {"plain", "gqa", "causal", "window-causal", "varlen-causal", "decode", "decode-append"}


# Some kernels serve a call only without its LSE and its gradients.
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("device", "backend"), ROUTES)
def test_cases(device, backend, name, dtype, training):
    essential = name in ESSENTIAL.get(backend, EVERYDAY) and dtype == torch.float16 and not training
    may_decline = backend != "vanilla" and (not essential or lacks_kernels(device, backend))
    run(
        within_limits(CASES[name], backend),
        backend,
        dtype,
        device,
        backward=training,
        lse=training,
        may_decline=may_decline,
    )


def lacks_kernels(device, backend):
    """Before Ampere only PyTorch has kernels, and TileLang has none for AMD."""
    if device.type != "cuda" or backend == "torch":
        return False
    return backend == "tilelang" if torch.version.hip else torch.cuda.get_device_capability(device) < (8, 0)


@pytest.mark.parametrize("seed", range(90))
@pytest.mark.parametrize(("device", "backend"), ROUTES)
def test_random_calls(device, backend, seed):
    training = seed % 2 == 0
    options = {"backward": training, "lse": training, "may_decline": backend != "vanilla"}
    run(within_limits(random_case(seed), backend), backend, DTYPES[seed % 3], device, **options)
