"""torchrun ranks under the alias, as a user starts them."""

import subprocess
import sys


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_alias_reaches_torchrun_ranks(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import os, pathlib, flash_attn\n"
        "pathlib.Path(__file__).with_name(os.environ['RANK']).write_text(flash_attn.flash_attn_func.__module__[:17])"
    )
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    python("-m", "flash_attn_compat", "run", *torchrun, script)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["flash_attn_compat"] * 2
