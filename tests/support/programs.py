"""Writing small programs, and running them in a Python of their own."""

import subprocess
import sys
import textwrap

TOP_LEVEL = ("flash_attn", "flash_attn_interface", "flash_attn_3")  # the names that the alias serves


def write(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(textwrap.dedent(text))
    return str(folder / name)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
