"""The import alias. `sandbox` undoes it in this process, and children import torch only where a test needs it."""

import os
import sys
import textwrap
import types
import warnings
from importlib import import_module, invalidate_caches, metadata
from importlib.util import find_spec

import pytest

import flash_attn_compat
from flash_attn_compat import bert_padding, install
from flash_attn_compat.backends.real_flash_attn import import_real, real_version
from flash_attn_compat.integrations import alias, installation
from tests.support.programs import TOP_LEVEL, python, write

pytestmark = pytest.mark.skipif(find_spec("flash_attn") is not None, reason="these assume that flash-attn is missing")


@pytest.fixture
def real(sandbox, tmp_path, monkeypatch):
    """A stand-in for flash-attn, whose modules import each other by name as upstream's do."""
    write(tmp_path, "flash_attn/__init__.py", "from flash_attn.flash_attn_interface import flash_attn_func")
    write(tmp_path, "flash_attn/flash_attn_interface.py", "def flash_attn_func(): return 'FA2'")
    write(tmp_path, "flash_attn/cute/__init__.py", "def late():\n import flash_attn.cute.late as m\n return m.NAME")
    write(tmp_path, "flash_attn/cute/late.py", "NAME = 'FA4'")
    write(tmp_path, "flash_attn_interface.py", "def flash_attn_func(): return 'FA3'")
    write(tmp_path, "flash_attn-2.7.4.dist-info/METADATA", "Name: flash_attn\nVersion: 2.7.4")
    monkeypatch.syspath_prepend(tmp_path)
    invalidate_caches()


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


@pytest.mark.parametrize(
    "name",
    ["flash_attn.ops.triton.cross_entropy", "flash_attn.ops.rms_norm", "flash_attn.losses", "flash_attn.cute",
     "flash_attn.core", "flash_attn.fa3", "flash_attn_2_cuda", "flash_attn_interface", "flash_attn_3"],
)  # fmt: skip
def test_what_we_do_not_serve_is_missing(sandbox, name):
    install()
    assert find_spec(name) is None
    with pytest.raises(ImportError):
        import_module(name)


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
    assert os.environ[installation.ENVIRONMENT_VARIABLE] == "fa2,fa3,legacy_unpad"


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


def test_a_real_package_stays_reachable(real):
    install(fa3=True)
    assert import_module("flash_attn").flash_attn_func is flash_attn_compat.flash_attn_func
    assert import_real("flash_attn").flash_attn_func() == "FA2"
    assert import_real("flash_attn_interface").flash_attn_func() == "FA3"
    assert import_real("flash_attn.cute").late() == "FA4"
    assert import_real("flash_attn") is import_real("flash_attn"), "a second import would register its operators twice"
    assert (real_version("flash-attn"), metadata.version("flash-attn")) == ("2.7.4", "2.8.3")
    assert import_module("flash_attn.flash_attn_interface").flash_attn_func is flash_attn_compat.flash_attn_func


def test_installing_over_an_imported_real_package(real):
    first = import_real("flash_attn")
    with pytest.warns(RuntimeWarning, match="the real flash-attn is already imported"):
        install()
    assert import_real("flash_attn") is first is not import_module("flash_attn")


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


def test_an_unknown_transformers_gets_a_warning_and_the_alias(sandbox, monkeypatch):
    monkeypatch.setattr(alias, "_PATCHES", {"old_import_utils": "report_available"})
    monkeypatch.setitem(sys.modules, "transformers", types.SimpleNamespace(__version__="4.44.2"))
    monkeypatch.setitem(sys.modules, "old_import_utils", types.ModuleType("old_import_utils"))
    with pytest.warns(RuntimeWarning, match=r"knows transformers 4\.57 and 5\.x, not 4\.44\.2"):
        install()
    assert find_spec("flash_attn")
