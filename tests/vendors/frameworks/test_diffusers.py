"""diffusers' flash backends on the CPU. run.sh starts this under `python -m flash_attn_compat run`."""

import subprocess
import sys

import pytest
import torch
from diffusers import FluxTransformer2DModel
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from torch.testing import assert_close

from flash_attn_compat import explain


@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "_flash_varlen_3"])
def test_flux_and_its_gradients(backend):
    model = FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    image = torch.randn(2, 20, 4, requires_grad=True)
    inputs = image, torch.randn(2, 7, 8), torch.randn(2, 8), torch.rand(2), torch.randn(20, 3), torch.randn(7, 3)

    def run():
        out = model(*inputs).sample
        return out, *torch.autograd.grad(out.square().sum(), image)

    native = run()
    with attention_backend(backend):
        assert explain(run).backend
        assert_close(run(), native, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", ["flash_varlen", "_flash_varlen_3"])
def test_flash_varlen_honours_a_key_mask_and_refuses_any_other(backend):
    q, k, v = torch.randn(2, 5, 3, 16), *torch.randn(2, 2, 9, 3, 16)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 0, 1, 0, 0, 0]]).bool()[:, None, None]
    native = dispatch_attention_fn(q, k, v, mask)
    with attention_backend(backend):
        assert_close(dispatch_attention_fn(q, k, v, mask), native)
        assert_close(dispatch_attention_fn(q, k, v, mask.expand(2, 3, 5, 9)), native)
        with pytest.raises(ValueError, match="the same for every query"):
            dispatch_attention_fn(q, k, v, torch.ones(1, 1, 5, 9).tril().bool())


def test_xformers_imports_and_chooses_as_it_would_without_the_alias():
    from xformers.ops.fmha import flash, flash3

    assert flash._flash_attn_cuda is flash3._C_flashattention3 is None
    import diffusers.models.unets.unet_2d_condition  # noqa: F401 (it imports xformers.ops)


def test_a_late_install_says_what_to_do(monkeypatch):
    monkeypatch.delenv("FLASH_ATTN_COMPAT_INSTALL")
    program = "import diffusers, flash_attn_compat; flash_attn_compat.install()"
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
    assert "diffusers.utils.import_utils already decided that flash-attn is missing" in said
    assert "python -m flash_attn_compat run" in said
