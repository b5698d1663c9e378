"""`python -m flash_attn_compat run`: start a program with `import flash_attn` served by this package."""

import argparse
import os
import subprocess
import sys

from ..integrations.installation import pass_to_children


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m flash_attn_compat run",
        usage="%(prog)s [--fa3] [--legacy-unpad] (script.py | -m module | -c code) [arguments ...]",
        description="Run a Python program, and the processes that it starts, with `import flash_attn` served by us.",
        allow_abbrev=False,
    )
    parser.add_argument("--fa3", action="store_true", help="serve FlashAttention-3's flash_attn_interface too")
    parser.add_argument("--legacy-unpad", action="store_true", help="unpad_input returns four values, as before 2.7")
    # Our options end where Python's own command line starts, and that is passed on untouched.
    start = next((i for i, word in enumerate(argv) if not word.startswith("--") and word != "-h"), len(argv))
    options = parser.parse_args([word for word in argv[:start] if word != "--"])
    if start == len(argv):
        parser.error("there is nothing to run; give a script, or -m and a module")
    if argv[start] in ("-E", "-I", "-S"):
        parser.error(f"{argv[start]} stops Python from loading the alias; call flash_attn_compat.install() instead")

    pass_to_children(fa3=options.fa3, legacy_unpad=options.legacy_unpad)
    command = [sys.executable, *argv[start:]]
    if sys.platform == "win32":  # exec there does not wait for the new program
        return subprocess.call(command)
    # A new interpreter in this process: signals and the exit code are the program's, and torch is not yet imported.
    os.execv(sys.executable, command)
