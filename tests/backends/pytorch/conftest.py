import pytest
import torch

from flash_attn_compat.backends.pytorch import attention as pytorch
from flash_attn_compat.backends.pytorch.attention import Hardware
from flash_attn_compat.core.attention.op import ATTENTION
from tests.support import torch_stand_ins as stand_ins

MACHINES = {
    "cpu": Hardware("cpu"),
    "v100": Hardware("nvidia", (7, 0), True),
    "t4": Hardware("nvidia", (7, 5), True),
    "a100": Hardware("nvidia", (8, 0), True),
    "rtx4090": Hardware("nvidia", (8, 9), True),
    "windows": Hardware("nvidia", (8, 9), False),
    "b200": Hardware("nvidia", (10, 0), True),
    "rocm": Hardware("rocm"),
    "mps": Hardware("other"),
}


@pytest.fixture
def machine(request, monkeypatch):
    """The backend takes CPU tensors to be on the named machine, whose operators have stand-ins."""
    monkeypatch.setattr(pytorch, "hardware", lambda device, width: MACHINES[request.param])
    if request.param == "rocm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    ATTENTION.forget_plans()
    with stand_ins.installed():
        yield request.param
    ATTENTION.forget_plans()
