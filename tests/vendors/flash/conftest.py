"""The CPU plays a GPU here, and the adapter may not read a tensor on it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from flash_attn_compat._backends.flash import attention as flash
from flash_attn_compat._backends.flash.generation import Generation
from flash_attn_compat._core.attention.op import ATTENTION

from . import arithmetic

HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__index__", "__float__"}


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in HOST_READS, f"{func.__name__} would stall a GPU and break a CUDA graph"
        return func(*args, **(kwargs or {}))


def _forget():
    flash.forget_packages()
    ATTENTION.forget_plans()


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch):
    """Starts as the module's ARCH. Call it with another to change GPU."""

    def become(arch):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: divmod(arch, 10))
        _forget()

    monkeypatch.setattr(flash.BACKEND, "devices", ("cpu", "cuda"))
    for name in "forward", "backward":
        monkeypatch.setattr(Generation, name, _without_host_reads(getattr(Generation, name)))
    # So that a buffer which should have been zeroed shows.
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda x, **options: _poisoned(empty_like(x, **options)))
    arithmetic.calls.clear()
    become(request.module.ARCH)
    yield become
    _forget()


def _without_host_reads(method):
    def guarded(*args):
        with NoHostReads():
            return method(*args)

    return guarded


def _poisoned(x):
    return x.fill_(torch.nan) if x.is_floating_point() and x.is_cpu else x
