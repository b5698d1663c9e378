"""The import alias, where no real flash-attn is installed."""

import os
import pkgutil
import sys
import textwrap
import types
import warnings
from importlib import import_module, metadata
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import flash_attn_compat
from flash_attn_compat import bert_padding, fa3, install, vllm
from flash_attn_compat._core.real_flash_attn import import_real, real_version
from flash_attn_compat._integrations import options
from flash_attn_compat._integrations.transformers.availability import serve_transformers
from tests.support.programs import TOP_LEVEL, python, write


def test_importing_us_changes_nothing_and_imports_no_framework():
    program = """
        import os, sys, torch
        before = list(sys.meta_path), list(sys.path), dict(os.environ)
        import flash_attn_compat
        assert before == (sys.meta_path, sys.path, dict(os.environ))
        print(*{"flash_attn", "transformers", "diffusers", "tilelang", "torch_npu", "fla"} & sys.modules.keys())
    """
    result = python("-c", textwrap.dedent(program))
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr


def test_the_alias_holds_our_very_functions(sandbox):
    install()
    import flash_attn
    from flash_attn.layers.rotary import apply_rotary_emb
    from flash_attn.ops.triton.rotary import apply_rotary

    assert flash_attn.flash_attn_varlen_func is flash_attn_compat.flash_attn_varlen_func
    assert flash_attn.flash_attn_interface._flash_attn_forward.__module__.startswith("flash_attn_compat.")
    assert apply_rotary_emb.__module__ == "flash_attn_compat.layers.rotary"
    assert apply_rotary.__module__ == "flash_attn_compat.ops.triton.rotary"
    assert import_module("flash_attn.bert_padding").unpad_input is bert_padding.unpad_input


def test_every_way_of_asking_agrees_on_the_version(sandbox):
    install()
    assert find_spec("flash_attn").name == "flash_attn"
    versions = {metadata.version(name) for name in ("flash_attn", "flash-attn", "Flash.Attn")}
    assert versions == {import_module("flash_attn").__version__} == {"2.8.3"}
    assert metadata.packages_distributions()["flash_attn"] == ["flash_attn"]
    assert not list(metadata.distributions(name="flash_attn", path=sys.path[:1]))


def test_every_module_at_an_upstream_path_is_served(sandbox):
    install()
    ours = [found.name for found in pkgutil.walk_packages(flash_attn_compat.__path__, "flash_attn_compat.")]
    mirrored = [name for name in ours if name.split(".")[1] in ("ops", "layers", "losses", "modules", "utils", "cute")]
    mirrored = [name for name in mirrored if "._" not in name]
    assert len(mirrored) >= 5
    for name in mirrored:
        module, served = import_module(name), import_module(name.replace("_compat", "", 1))
        assert served is not module, "whoever patches the alias must leave ours alone"
        for key, value in vars(module).items():
            assert not callable(value) or key.startswith("__") or getattr(served, key) is value


@pytest.mark.parametrize("name", ["flash_attn.models.t5", "flash_attn.ops.triton.linear", "flash_attn.core"])
def test_a_missing_module_says_that_the_alias_lacks_it(sandbox, name):
    install()
    assert find_spec(name) is None
    with pytest.raises(ModuleNotFoundError, match=f"'{name}'.* alias of flash_attn_compat here, which lacks") as raised:
        import_module(name)
    assert raised.value.name == name


def test_a_converter_of_checkpoints_can_be_imported_and_says_why_it_cannot_be_called(sandbox):
    install()
    from flash_attn.models.opt import remap_state_dict_hf_opt

    with pytest.raises(NotImplementedError, match=r"remap_state_dict_hf_opt: flash_attn.models is out of scope"):
        remap_state_dict_hf_opt({}, None)


@pytest.mark.parametrize(("module", "name"), [("gpt", "GPTModel"), ("bert", "BertModel"), ("vit", "VisionTransformer")])
def test_a_model_can_be_imported_and_subclassed_and_says_why_it_cannot_be_built(sandbox, module, name):
    install()
    model = getattr(import_module(f"flash_attn.models.{module}"), name)
    assert not isinstance(torch.nn.Identity(), model)
    for build in model, model.from_pretrained, type("Subclass", (model,), {}):
        with pytest.raises(NotImplementedError, match=rf"{name}: flash_attn.models is out of scope"):
            build("config")


def test_vllms_package_takes_the_argument_order_of_either_generation(sandbox):
    install()
    from vllm_flash_attn import flash_attn_func, flash_attn_with_kvcache
    from vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

    q, k = torch.randn(5, 2, 8), torch.randn(7, 2, 8)
    cu_q, cu_k, out = torch.tensor([0, 2, 5]), torch.tensor([0, 4, 7]), torch.empty_like(q)
    expected = flash_attn_compat.flash_attn_varlen_func(q, k, k, cu_q, cu_k, 3, 4, 0.0, 0.5, True)
    assert flash_attn_varlen_func(q, k, k, cu_q, cu_k, 3, 4, 0.0, 0.5, True, out=out) is out
    assert torch.equal(out, expected)
    assert torch.equal(flash_attn_varlen_func(q, k, k, 3, cu_q, 4, cu_k, softmax_scale=0.5, causal=True), expected)
    assert (flash_attn_func, flash_attn_with_kvcache) == (
        flash_attn_compat.flash_attn_func,
        vllm.flash_attn_with_kvcache,
    )


@pytest.mark.parametrize("module", ["flash_attn_3._C", "flash_attn_interface"])
def test_fa3s_extension_and_operators_are_served(sandbox, module):
    install(fa3=True)
    import_module(module)
    assert "flash_attn_3._C" in sys.modules
    inputs = [torch.randn(2, 5, 2, 8, requires_grad=True) for _ in "qkv"]
    expected, dout = fa3.flash_attn_func(*inputs, causal=True, window_size=(2, 0)), torch.randn(2, 5, 2, 8)
    gradients, mask = [torch.empty_like(x) for x in inputs], {"is_causal": True, "window_size_left": 2}
    with torch.no_grad():
        out, lse, *_ = torch.ops.flash_attn_3.fwd(*inputs, **mask)
        torch.ops.flash_attn_3.bwd(dout, *inputs, out, lse, *gradients, **mask)
        torch.testing.assert_close(torch.ops.flash_attn_3.fwd(*inputs)[0], fa3.flash_attn_func(*inputs))
    torch.testing.assert_close((out, *gradients), (expected, *torch.autograd.grad(expected, inputs, dout)))
    assert import_module("flash_attn_3_cuda").fwd is import_module("flash_attn_interface").flash_attn_3_cuda.fwd


@pytest.mark.parametrize("build", ["flash_attn_3/_C.py", "xformers/flash_attn_3/_C.py"])
def test_fa3s_operators_are_left_to_a_compiled_build(sandbox, tmp_path, monkeypatch, build):
    write(tmp_path, build, "")
    monkeypatch.syspath_prepend(tmp_path)
    install(fa3=True)
    import_module("flash_attn_interface")
    assert "flash_attn_3._C" not in sys.modules


def test_the_optional_extensions_are_served_unless_the_project_has_such_a_module(sandbox, tmp_path, monkeypatch):
    install()
    write(tmp_path, "rotary_emb.py", "OWNER = 'the project'")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_module("rotary_emb").OWNER == "the project"
    assert import_module("xentropy_cuda_lib").forward(torch.zeros(1, 1), torch.tensor([0]), 0.0)[0] == 0
    assert import_module("dropout_layer_norm").dropout_add_ln_fwd and import_module("fused_dense_lib").linear_bias_wgrad


def test_the_extension_and_the_operators_are_served(sandbox):
    install()
    q = torch.randn(1, 4, 2, 8)
    expected = import_module("flash_attn").flash_attn_func(q, q, q, softmax_scale=0.5, causal=True)
    out = torch.ops.flash_attn._flash_attn_forward(q, q, q, 0.0, 0.5, True, -1, -1, 0.0, None, False)[0]
    assert torch.equal(out, expected)
    out = import_module("flash_attn_2_cuda").fwd(q, q, q, None, None, 0.0, 0.5, True, -1, -1, 0.0, False, None)[0]
    assert torch.equal(out, expected)


def test_fa3_is_missing_until_it_is_asked_for(sandbox):
    install()
    assert find_spec("flash_attn_interface") is find_spec("flash_attn_3") is find_spec("flash_attn_3_cuda") is None


def test_a_second_call_does_nothing_but_add_options(sandbox):
    install()
    padding = import_module("flash_attn.bert_padding")
    before = list(sys.meta_path), dict(os.environ), sys.modules["flash_attn"]
    install()
    assert before == (sys.meta_path, dict(os.environ), sys.modules["flash_attn"])

    install(fa3=True, legacy_unpad=True)
    install()
    assert padding.unpad_input is bert_padding.unpad_input_legacy is not bert_padding.unpad_input
    for name in "flash_attn_interface", "flash_attn_3.flash_attn_interface":
        assert import_module(name).flash_attn_func is import_module("flash_attn_compat.fa3").flash_attn_func
    assert metadata.version("flash_attn_3") == import_module("flash_attn_3").__version__
    assert os.environ[options.ENVIRONMENT_VARIABLE] == "fa2,fa3,legacy_unpad"


def test_the_alias_is_never_taken_for_the_real_package(sandbox):
    install(fa3=True)
    ours = import_module("flash_attn")
    for name in TOP_LEVEL:
        with pytest.raises(ImportError):
            import_real(name)
    assert real_version("flash-attn") is real_version("flash-attn-3") is None
    assert import_module("flash_attn") is ours


def test_nor_is_an_alias_made_by_hand(sandbox):
    sys.modules["flash_attn"] = flash_attn_compat
    with pytest.raises(ImportError, match="under another name"):
        import_real("flash_attn")


@pytest.mark.parametrize("verdict", [{"FLASH_ATTN_2_AVAILABLE": False}, {"flash_attn_varlen_func": None}])
def test_a_late_call_names_the_library_and_the_cure(sandbox, monkeypatch, verdict):
    monkeypatch.setitem(sys.modules, "some_model", types.ModuleType("some_model"))
    vars(sys.modules["some_model"]).update(verdict)
    with pytest.warns(RuntimeWarning, match="some_model already decided .* missing.*python -m flash_attn_compat run"):
        install()


def test_a_timely_call_is_quiet(sandbox):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        install()


@pytest.mark.parametrize(
    ("version", "warning", "available"),
    [("4.35.2", r"needs transformers 4\.36 or later, not 4\.35\.2", False), ("7.0.0.dev0", r"tested .* up to", True)],
)
def test_a_transformers_outside_the_tested_range(sandbox, monkeypatch, version, warning, available):
    import_utils = types.SimpleNamespace(is_flash_attn_2_available=lambda: False)
    monkeypatch.setitem(sys.modules, "transformers", types.SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, "transformers.utils.import_utils", import_utils)
    monkeypatch.delitem(sys.modules, "transformers.modeling_utils", raising=False)
    with pytest.warns(RuntimeWarning, match=warning):
        serve_transformers(2)
    assert import_utils.is_flash_attn_2_available() is available


@pytest.mark.parametrize(("module", "wanted"), [("flash", "flash_attn"), ("flash3", "flash_attn_3")])
def test_xformers_does_not_see_the_alias(sandbox, tmp_path, monkeypatch, module, wanted):
    source = f"import importlib.util; found = importlib.util.find_spec({wanted!r})"
    write(tmp_path, f"xformers/ops/fmha/{module}.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    install(fa3=True)
    ours = import_module("flash_attn")
    with mock.patch.dict(sys.modules):
        assert import_module(f"xformers.ops.fmha.{module}").found is None
        assert import_module("flash_attn") is ours


def test_hub_kernels_are_ours_only_where_no_real_build_fits(sandbox, monkeypatch):
    def get_kernel(repo_id, version=None):
        if version != 2:
            raise FileNotFoundError("no build for this machine")
        return "the real build"

    kernels = types.ModuleType("kernels")
    vars(kernels).update(get_kernel=get_kernel, has_kernel=lambda repo_id: False)
    monkeypatch.setitem(sys.modules, "kernels", kernels)
    install(fa3=True)
    assert kernels.has_kernel("kernels-community/flash-attn3") and not kernels.has_kernel("kernels-community/relu")
    assert kernels.get_kernel("kernels-community/flash-attn3", version=2) == "the real build"
    with pytest.warns(RuntimeWarning, match="stands in for kernels-community/flash-attn3.*no build for this machine"):
        kernel = kernels.get_kernel("kernels-community/flash-attn3")
    assert kernel.flash_attn_func is kernel.flash_attn_interface.flash_attn_func is fa3.flash_attn_func
    with pytest.raises(FileNotFoundError):
        kernels.get_kernel("kernels-community/relu")
