"""Turning `sdpa` on. Its hooks last as long as a process does."""

from pathlib import Path

import pytest
import torch

from tests.support.programs import python


def test_pytorchs_entry_points():
    result = python("-m", "pytest", "-q", Path(__file__).with_name("patched.py"))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="nothing is redirected where CUDA is real")
def test_run_beside_the_redirection():
    program = """if True:
        import torch
        from torch.nn.functional import scaled_dot_product_attention as sdpa

        q = torch.ones(1, 2, 128, 64, device="cuda")
        sdpa(q, q, q)
        on_host = torch.ones(1, 1, 2, 8, requires_grad=True)
        sdpa(on_host, on_host, on_host).sum().backward()
        assert on_host.grad.allclose(torch.ones(8))
    """
    result = python("-m", "flash_attn_compat", "run", "--sdpa", "--redirect-cuda=cpu", "--summary", "-c", program)
    assert result.returncode == 0, result.stderr
    assert "1 call of attention on cpu" in result.stderr


def test_nothing_is_patched_without_the_option():
    assert not torch.ops.aten.scaled_dot_product_attention.default.has_kernel_for_dispatch_key("AutogradCPU")
