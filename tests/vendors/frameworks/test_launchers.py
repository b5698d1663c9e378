"""Whole programs as a user starts them: torchrun ranks under the alias, and the demo."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_alias_reaches_torchrun_ranks(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import os, pathlib, flash_attn\n"
        "pathlib.Path(__file__).with_name(os.environ['RANK']).write_text(flash_attn.flash_attn_func.__module__)"
    )
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    python("-m", "flash_attn_compat", "run", *torchrun, script)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["flash_attn_compat.flash_attn_interface"] * 2


def test_the_demo():
    said = python(ROOT / "examples" / "demo.py", "--long-tokens=128", "--new-tokens=10", "--repeats=1")
    for line in "backend: cpu", "Paris", "7421", "same tokens as PyTorch's attention: yes":
        assert line in said
    assert said.count(" ms") == 8
