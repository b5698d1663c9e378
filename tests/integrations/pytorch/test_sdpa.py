"""Turning `sdpa` on. Its hooks last as long as a process does."""

from pathlib import Path

import torch

from tests.support.programs import python


def test_pytorchs_entry_points():
    result = python("-m", "pytest", "-q", Path(__file__).with_name("patched.py"))
    assert result.returncode == 0, result.stdout + result.stderr


def test_run():
    program = "import torch; q = torch.ones(1, 2, 128, 64); torch.nn.functional.scaled_dot_product_attention(q, q, q)"
    result = python("-m", "flash_attn_compat", "run", "--sdpa", "--summary", "-c", program)
    assert "1 call of attention on cpu" in result.stderr


def test_nothing_is_patched_without_the_option():
    assert not torch.ops.aten.scaled_dot_product_attention.default.has_kernel_for_dispatch_key("AutogradCPU")
