import os

import pytest
import torch_npu  # noqa: F401

from tests.vendors.npu.real.shadow import Shadow
from tests.vendors.npu.simulation.machine import MACHINE, SOCS

MACHINE.chip = {soc: chip for chip, soc in SOCS.items()}[os.environ["STUB_SOC"]]
MACHINE.cann = os.environ["STUB_CANN"]


@pytest.fixture
def shadow(capfd, recwarn):
    with Shadow() as mode:
        yield mode
    said = capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert "fall back to run on the CPU" not in said
