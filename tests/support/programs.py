"""Writing small programs, and running them in a Python of their own."""

import os
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

TOP_LEVEL = (
    "flash_attn",
    "flash_attn_2_cuda",
    "flash_attn_interface",
    "flash_attn_3",
    "flash_attn_3_cuda",
    "vllm_flash_attn",
    "dropout_layer_norm",
    "fused_dense_lib",
    "rotary_emb",
    "xentropy_cuda_lib",
)  # the names that the alias serves


def write(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(textwrap.dedent(text))
    return str(folder / name)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


class Environment:
    """A new virtual environment that has no pip, and sees this one's packages behind its own."""

    def __init__(self, folder):
        venv.create(folder, symlinks=os.name != "nt")
        paths = sysconfig.get_paths(vars={"base": folder, "platbase": folder})
        self.site, self.python = Path(paths["purelib"]), Path(paths["scripts"], "python")
        write(self.site, "main.pth", f"import site; site.addsitedir({sysconfig.get_path('purelib')!a})")

    def run(self, *arguments):
        arguments = [textwrap.dedent(argument) for argument in arguments]
        result = subprocess.run([self.python, *arguments], capture_output=True, text=True, cwd=self.site.parent)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def files(self):
        return {path for path in self.site.rglob("*") if "__pycache__" not in path.parts}
