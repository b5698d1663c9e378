"""Each private name of PyTorch still means what we take it to mean, and we work without any of them."""

import re
import subprocess
import sys
from pathlib import Path

import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_compat
from flash_attn_compat._core.dispatch import torch_private


def test_every_name_is_there():
    assert torch_private.missing == ["_C._get_fp32_precision_getter"] * (torch.__version__ < "2.9")


def test_dispatch_modes():
    with FlopCounterMode(display=False) as counter:
        assert torch_private.has_dispatch_mode()
        assert torch_private.flop_formulas() == [counter.flop_registry]
    assert not torch_private.has_dispatch_mode()


def test_func_transforms():
    assert torch.vmap(lambda x: x * torch_private.in_func_transform())(torch.ones(1))
    assert not torch_private.in_func_transform()


def test_forward_mode():
    with forward_ad.dual_level():
        assert torch_private.in_forward_mode()
    assert torch.func.jvp(lambda x: x * torch_private.in_forward_mode(), (torch.ones(1),), (torch.ones(1),))[0]
    assert not torch_private.in_forward_mode()


def test_zero_tensors():
    assert torch_private.is_zero_tensor(torch._efficientzerotensor(1))
    assert not torch_private.is_zero_tensor(torch.zeros(1))


def test_the_library_holds_an_extension_module():
    assert Path(torch_private.library_path).suffix in (".so", ".pyd")


def test_operators():
    @torch.library.custom_op("flash_attn_compat_test::slope", mutates_args=())
    def slope(point: torch.Tensor) -> torch.Tensor:
        with torch_private.autograd_inside_operator(), torch.enable_grad():
            leaf = point.detach().requires_grad_()
            return torch.autograd.grad(leaf * leaf, leaf)[0]

    assert slope(torch.tensor(3.0)) == 6
    assert torch_private.argument_names(torch.ops.flash_attn_compat_test.slope.default) == {"point"}
    assert torch_private.without_dispatch(slope).__name__ == "slope"


WITHOUT_THEM = """
import operator, torch
attrgetter = operator.attrgetter
operator.attrgetter = lambda *paths: attrgetter(*("gone" if "._" in f".{p}" else p for p in paths))
import flash_attn_compat as fa
from flash_attn_compat._core.dispatch import torch_private
operator.attrgetter = attrgetter
assert len(torch_private.missing) >= 7, torch_private.missing
torch.manual_seed(0)
q = torch.randn(1, 9, 2, 8, requires_grad=True)
heads_first = q.transpose(1, 2)
outs = fa.flash_attn_func(q, q, q), torch.nn.functional.scaled_dot_product_attention(*[heads_first] * 3).transpose(1, 2)
torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), q)) for out in outs))
"""


def test_attention_works_without_them():
    subprocess.run([sys.executable, "-c", WITHOUT_THEM], check=True)


def test_no_other_file_uses_one():
    """The redirection of CUDA replaces parts of PyTorch, and has its own test of names that disappear."""
    package = Path(flash_attn_compat.__file__).parent
    private = re.compile(r"(?<!\")\btorch(?!\.ops)(\.[a-z]\w*)*\._[A-Za-z]|\._schema\b|\._init_fn\b")
    files = (file for file in package.rglob("*.py") if file.parent.name != "cuda_redirect")
    users = {file.name for file in files if private.search(file.read_text(encoding="utf-8"))}
    assert users <= {"torch_private.py", "private.py"}
