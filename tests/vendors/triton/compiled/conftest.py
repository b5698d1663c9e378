import pytest
import torch

from flash_attn_compat._backends.triton.toolchain import Gpu
from tests.support.attention import prepare
from tests.vendors.triton.compiler import Compiler
from tests.vendors.triton.on_cpu import forget, pretend


@pytest.fixture
def kernels_of():
    """The compiled kernels that a case would launch on an architecture."""

    def compile_case(case, arch, dtype=torch.bfloat16, how=Compiler):
        gpu = Gpu(arch, 100)
        call, kwargs = prepare(case, dtype, backward=case.differentiable)
        with pytest.MonkeyPatch.context() as monkeypatch:
            compiler = how(monkeypatch, gpu)
            pretend(monkeypatch, gpu, compiler)
            out = call.fn(**kwargs, backend="triton")[0]
            if case.differentiable:
                out.backward(torch.zeros_like(out))
        return compiler.compiled

    yield compile_case
    forget()
