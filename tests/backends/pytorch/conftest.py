import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.torch_version import TorchVersion

from flash_attn_compat._backends.common import sdpa
from flash_attn_compat._backends.pytorch import attention as pytorch
from flash_attn_compat._backends.pytorch import mps, operators
from flash_attn_compat._backends.pytorch.attention import Hardware
from flash_attn_compat._core.attention.op import ATTENTION
from tests.support import torch_stand_ins as stand_ins

MACHINES = {
    "cpu": Hardware("cpu"),
    "v100": Hardware("nvidia", (7, 0), True),
    "t4": Hardware("nvidia", (7, 5), True),
    "a100": Hardware("nvidia", (8, 0), True),
    "rtx4090": Hardware("nvidia", (8, 9), True),
    "windows": Hardware("nvidia", (8, 9), False),
    "h100": Hardware("nvidia", (9, 0), True),  # where SDPA prefers cuDNN
    "rocm": Hardware("rocm"),
    "rocm6": Hardware("rocm"),  # with torch 2.8
    "xpu": Hardware("xpu"),
    "mps": Hardware("mps"),
    "mps-2.12": Hardware("mps"),
    "other": Hardware("other"),
}


def _fits_sdpa(facts):
    return facts.q.dtype.itemsize == 2 and facts.head_dim % 8 == 0 and facts.head_dim == facts.head_dim_v <= 192


def _forget():
    ATTENTION.forget_plans()
    operators.lse_is_in_base_2.cache_clear()


@pytest.fixture
def machine(request, monkeypatch):
    """The backend takes CPU tensors to be on the named machine, whose operators have stand-ins."""
    name = request.param
    monkeypatch.setattr(pytorch, "hardware", lambda device, width: MACHINES[name])
    monkeypatch.setattr(sdpa, "has_flash_kernel", _fits_sdpa)
    preferred = SDPBackend.CUDNN_ATTENTION if name == "h100" else None
    monkeypatch.setattr(sdpa, "preferred_kernel", lambda facts: preferred if _fits_sdpa(facts) else None)
    if name.startswith("rocm"):
        monkeypatch.setattr(torch.version, "hip", "6.4" if name == "rocm6" else "7.0")
        monkeypatch.setattr(torch, "__version__", TorchVersion("2.8.0" if name == "rocm6" else "2.9.0"))
    if name.startswith("mps"):
        monkeypatch.setattr(torch, "__version__", TorchVersion("2.12.0" if name == "mps-2.12" else "2.13.0"))
        monkeypatch.setattr(mps, "scaled_dot_product_attention", stand_ins.metal)
    _forget()
    with stand_ins.installed():
        yield name
    _forget()
