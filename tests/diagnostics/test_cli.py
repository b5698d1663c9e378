import json

import pytest
import torch

from flash_attn_compat import flash_attn_func
from flash_attn_compat._backends import cpu
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.dispatch import router
from flash_attn_compat._tools.cli import run as run_command


def test_info_is_the_default(command):
    run = command()
    assert run == command("info") and run.code == 0
    assert "vanilla     ready on cpu" in run.out and "gated delta rule" in run.out
    machine = json.loads(command("--json").out)
    assert list(machine["backends"]["attention"]) == [backend.name for backend in ATTENTION.backends]


def test_info_reports_a_missing_extension_and_a_broken_vendor(python, tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    program = f"""
import os, runpy, sys
sys.path.insert(0, {str(tmp_path)!r})
sys.modules["flash_attn_compat._backends.cpu._kernels"] = None
import flash_attn_compat  # a mistyped value must not raise here, where the command line could not catch it
del os.environ["FLASH_ATTN_COMPAT_VERIFY"]
runpy.run_module("flash_attn_compat", run_name="__main__")
"""
    run = python("-c", program, FLASH_ATTN_COMPAT_VERIFY="ture")
    text = " ".join(run.out.split())
    assert run.code == 0 and "undefined symbol: _ZN3c10" in text
    assert "cpu unavailable: its C++ extension is missing" in text and "torch ready on cpu" in text


@pytest.mark.parametrize(
    ("argv", "choice"),
    [
        (["chekc"], "replay"),
        (["check", "--backend", "vanila"], "vanilla"),
        (["check", "--dtype", "half"], "bfloat16"),
        (["check", "--feature", "windows"], "softcap"),
        (["check", "--device", "gpu"], "cpu"),
        (["replay", "call", "--backend", "flash"], "flash_attn"),
    ],
)
def test_a_mistyped_word_lists_the_choices(command, argv, choice):
    run = command(*argv)
    assert run.code == 2 and choice in run.err.splitlines()[-1].split("choose from")[1]


@pytest.mark.parametrize(
    ("name", "advice"),
    [("BACKEND", "vanilla"), ("VERIFY", "true"), ("VERIFY_SAVE", "a folder that exists"), ("ISA", "baseline")],
)
def test_a_mistyped_environment_value_lists_the_choices(command, monkeypatch, name, advice):
    monkeypatch.setattr(cpu.extension, "_chosen", "")
    monkeypatch.setenv(f"FLASH_ATTN_COMPAT_{name}", "no/such")
    run = command("info")
    assert run.code == 2 and run.err.startswith(f"error: FLASH_ATTN_COMPAT_{name} is 'no/such'") and advice in run.err


def test_run_gets_the_rest_untouched(command, monkeypatch):
    seen = []
    monkeypatch.setattr(run_command, "main", lambda argv: seen.append(argv) or 7)
    assert command("run", "--fa3", "-m", "x", "--help", "--", "y").code == 7
    assert seen == [["--fa3", "-m", "x", "--help", "--", "y"]]


@pytest.mark.parametrize("words", [[], ["info"], ["check"], ["replay"], ["bench"], ["run"]])
def test_help(command, words):
    run = command(*words, "--help")
    assert run.code == 0 and run.out.startswith(" ".join(["usage: python -m flash_attn_compat", *words]))


def test_an_install_without_the_extension_warns_once(monkeypatch):
    monkeypatch.setattr(cpu.extension, "load_error", "its C++ extension is missing; reinstall")
    monkeypatch.setattr(router, "_warned", set())
    ATTENTION.forget_plans()
    with pytest.warns(RuntimeWarning, match="cannot use its cpu backend.*reinstall") as caught:
        for length in 3, 4:
            flash_attn_func(*torch.randn(3, 1, length, 1, 8))
    ATTENTION.forget_plans()
    assert len(caught) == 1
