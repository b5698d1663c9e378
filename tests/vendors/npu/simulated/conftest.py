import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

from flash_attn_compat._backends.npu import delta_rule_chain as npu_chain
from flash_attn_compat._backends.npu import vendor
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from flash_attn_compat._core.dispatch import buffers, first_use, tensors
from tests.vendors.npu.simulation import device, fla_npu, releases
from tests.vendors.npu.simulation.machine import MACHINE

CHECK = first_use._failure
device.register()


def _on_device(fn):
    def call(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.memory, (args, kwargs))
        return tree_map_only(torch.Tensor, device.NpuTensor, fn(*args, **kwargs))

    return call


@pytest.fixture(autouse=True)
def boot(monkeypatch):
    """Every test starts on a 910B with the installed release. Calling this swaps the machine for another.

    Tests count the operators' calls, so the first-use check runs only with `checked`.
    """

    def start(chip="910B", release=releases.INSTALLED, cann="9.0.0", chain=True, checked=False, replaced_kernel=False):
        MACHINE.chip, MACHINE.cann, MACHINE.replaced_kernel = chip, cann, replaced_kernel
        MACHINE.forget()
        releases.load(release)
        monkeypatch.setattr(first_use, "_failures", {})
        monkeypatch.setattr(first_use, "_failure", CHECK if checked else lambda *arguments: "")
        package = SimpleNamespace(**{name: _on_device(fn) for name, fn in fla_npu.OPERATORS.items()})
        monkeypatch.setitem(sys.modules, "fla_npu.ops.ascendc", package if chain else None)
        for cached in vendor.stack, npu_chain._package:
            cached.cache_clear()
        ATTENTION.forget_plans()
        DELTA_RULE.forget_plans()

    for module in buffers, tensors:
        monkeypatch.setattr(module, "PLAIN", (*module.PLAIN, device.NpuTensor))  # as real NPU tensors are
    start()
    return start
