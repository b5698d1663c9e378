"""The alias in front of a stand-in for flash-attn, whose modules import each other by name as upstream's do."""

import pickle
from importlib import import_module, invalidate_caches, metadata

import pytest
import torch

import flash_attn_compat
from flash_attn_compat import install
from flash_attn_compat._core.real_flash_attn import import_real, real_version
from flash_attn_compat.layers import rotary
from tests.support.programs import write

FILES = {
    "flash_attn/__init__.py": "from flash_attn.flash_attn_interface import flash_attn_func",
    "flash_attn/flash_attn_interface.py": """
        import flash_attn_2_cuda as flash_attn_gpu
        def flash_attn_func(): return "FA2"
    """,
    "flash_attn/cute/__init__.py": "def late():\n import flash_attn.cute.late as m\n return m.NAME",
    "flash_attn/cute/interface.py": "def _flash_attn_fwd(q, k, v, mask_mod=None): return 'FA4'",
    "flash_attn/cute/late.py": "NAME = 'FA4'",
    "flash_attn/layers/rotary.py": """
        import torch
        ONLY_UPSTREAM = 1
        def apply_rotary_emb(x, cos, sin): return "fused"
        class RotaryEmbedding(torch.nn.Module):
            def forward(self, qkv): return "fused", self.dim
    """,
    "flash_attn/models/gpt.py": """
        from flash_attn import flash_attn_func
        from flash_attn.layers.rotary import ONLY_UPSTREAM
    """,
    "flash_attn/modules/mha.py": "ParallelMHA = 'tensor parallel'",
    "flash_attn/ops/triton/linear.py": "NAME = 'linear'",
    "flash_attn/ops/triton/rotary.py": "raise RuntimeError('0 active drivers')",
    "flash_attn_2_cuda.py": "NAME = 'compiled'",
    "flash_attn_interface.py": "def flash_attn_func(): return 'FA3'",
    "flash_attn-2.7.4.dist-info/METADATA": "Name: flash_attn\nVersion: 2.7.4",
}


@pytest.fixture(autouse=True)
def real(sandbox, tmp_path, monkeypatch):
    for name, text in FILES.items():
        write(tmp_path, name, text)
    monkeypatch.syspath_prepend(tmp_path)
    invalidate_caches()


class OnCuda(torch.Tensor):
    is_cuda = True


def test_the_backend_reaches_the_real_package():
    install(fa3=True)
    assert import_module("flash_attn").flash_attn_func is flash_attn_compat.flash_attn_func
    assert import_real("flash_attn").flash_attn_func() == "FA2"
    assert import_real("flash_attn_interface").flash_attn_func() == "FA3"
    assert import_real("flash_attn.cute").late() == "FA4"
    assert import_real("flash_attn") is import_real("flash_attn"), "a second import would register its operators twice"
    assert (real_version("flash-attn"), metadata.version("flash-attn")) == ("2.7.4", "2.8.3")
    assert import_module("flash_attn.flash_attn_interface").flash_attn_func is flash_attn_compat.flash_attn_func


def test_installing_over_an_imported_real_package():
    first = import_real("flash_attn")
    with pytest.warns(RuntimeWarning, match="the real flash-attn is already imported"):
        install()
    assert import_real("flash_attn") is first is not import_module("flash_attn")


def test_the_modules_and_names_that_we_lack_are_the_real_ones():
    install()
    gpt = import_module("flash_attn.models.gpt")
    assert (gpt.flash_attn_func, gpt.ONLY_UPSTREAM) == (flash_attn_compat.flash_attn_func, 1)
    assert import_module("flash_attn.ops.triton.linear").NAME == "linear"
    extension = import_module("flash_attn.flash_attn_interface").flash_attn_gpu
    assert extension is import_module("flash_attn_2_cuda") and extension.NAME == "compiled"
    assert import_module("flash_attn.modules.mha").ParallelMHA == "tensor parallel"
    with pytest.raises(ModuleNotFoundError, match="which lacks"):
        import_module("flash_attn.nowhere")


def test_cuda_tensors_keep_the_fused_kernels():
    install()
    served = import_module("flash_attn.layers.rotary")
    x, (cos, sin), qkv = torch.randn(1, 3, 2, 8), torch.randn(2, 3, 4), torch.randn(1, 3, 3, 2, 8)
    assert served.apply_rotary_emb(x.as_subclass(OnCuda), cos, sin) == "fused"
    assert served.apply_rotary_emb(x=x.as_subclass(OnCuda), cos=cos, sin=sin) == "fused"
    assert torch.equal(served.apply_rotary_emb(x, cos, sin), rotary.apply_rotary_emb(x, cos, sin))

    layer, function = pickle.loads(pickle.dumps((served.RotaryEmbedding(8), served.apply_rotary_emb)))
    assert function is served.apply_rotary_emb
    assert layer(qkv.as_subclass(OnCuda)) == ("fused", 8)
    assert torch.equal(layer(qkv.clone()), rotary.RotaryEmbedding(8)(qkv))


def test_cuda_tensors_keep_the_private_passes_of_fa4():
    install()
    forward, x = import_module("flash_attn.cute.interface")._flash_attn_fwd, torch.ones(1, 3, 2, 8)
    assert forward(x.as_subclass(OnCuda), x, x, mask_mod=print) == "FA4"
    torch.testing.assert_close(forward(x, x, x)[0], x)


def test_ours_serve_where_the_real_module_fails_to_import():
    install()
    assert import_module("flash_attn.ops.triton.rotary").apply_rotary is rotary.apply_rotary


def test_a_real_package_built_for_another_torch_does_no_harm(tmp_path):
    write(tmp_path, "flash_attn/flash_attn_interface.py", "raise ImportError('undefined symbol')")
    install()
    assert import_module("flash_attn.layers.rotary").apply_rotary_emb is rotary.apply_rotary_emb
    assert import_module("flash_attn.ops.triton.linear").NAME == "linear"
    with pytest.raises(ImportError, match="undefined symbol"):
        import_real("flash_attn")
