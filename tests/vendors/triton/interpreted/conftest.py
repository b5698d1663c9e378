import pytest
import torch

from flash_attn_compat._backends.triton.toolchain import Gpu
from tests.vendors.triton.interpreter import Interpreter
from tests.vendors.triton.on_cpu import forget, pretend


@pytest.fixture
def interpret(monkeypatch):
    """Runs the kernels in the interpreter, with this architecture's tiles. More processors split the keys more."""

    def start(arch="sm_90", processors=16):
        interpreter = Interpreter(monkeypatch)
        pretend(monkeypatch, Gpu(arch, processors), interpreter)
        return interpreter

    def poisoned(*arguments, **options):
        """NaN shows what a kernel left unwritten."""
        x = new_empty(*arguments, **options)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    yield start
    forget()
