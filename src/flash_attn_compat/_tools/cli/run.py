"""`python -m flash_attn_compat run`: start a program with `import flash_attn` served by this package."""

import argparse
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

from ..._integrations.cuda_redirect import choose
from ..._integrations.installation import pass_to_children


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m flash_attn_compat run",
        usage="%(prog)s [options] (script.py | -m module | -c code | command) [arguments ...]",
        description="Run a Python program, and the processes that it starts, with `import flash_attn` served by us.",
        allow_abbrev=False,
    )
    parser.add_argument("--fa3", action="store_true", help="serve FlashAttention-3's flash_attn_interface too")
    parser.add_argument("--legacy-unpad", action="store_true", help="unpad_input returns four values, as before 2.7")
    parser.add_argument(
        "--redirect-cuda", nargs="?", const=True, default=False, metavar="DEVICE",
        help="where there is no CUDA, use this device in its place (default: the best that there is)",
    )  # fmt: skip
    start = next((i for i in range(len(argv)) if not _is_ours(argv, i)), len(argv))
    options, unknown = parser.parse_known_args([word for word in argv[:start] if word != "--"])
    try:
        device = choose(options.redirect_cuda)
    except ValueError as error:
        parser.error(str(error))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if start == len(argv):
        parser.error("there is nothing to run; give a script, a command, or -m and a module")
    command = _command(argv[start:])
    if flag := _isolating_flag(command):
        parser.error(f"{flag} stops Python from loading the alias; call flash_attn_compat.install() instead")

    pass_to_children(fa3=options.fa3, legacy_unpad=options.legacy_unpad, device=device)
    if sys.platform == "win32":  # exec there does not wait for the new program
        # The console sends Ctrl-C and Ctrl-Break to the program too, which may need time to save its work.
        for key in signal.SIGINT, signal.SIGBREAK:
            signal.signal(key, signal.SIG_IGN)
        # A crash has a code such as 0xC0000005, which sys.exit passes on only as a signed number.
        return ctypes.c_int32(subprocess.call(command)).value
    # A new program in this process: signals and the exit code are its own, and torch is not yet imported.
    os.execv(command[0], command)


def _is_ours(argv: list[str], i: int) -> bool:
    """Our options end where the program's command line starts, and that is passed on untouched."""
    word = argv[i]
    if i and argv[i - 1] == "--redirect-cuda" and re.fullmatch(r"\w+(:\d+)?", word):
        return not os.path.exists(word) and not _find(word)
    return word.startswith("--") or word == "-h"


def _find(name: str) -> str | None:
    """A command such as torchrun, from this environment even if it is not activated."""
    folders = os.pathsep.join([os.path.dirname(sys.executable), sysconfig.get_path("scripts")])
    return shutil.which(name, path=folders) or shutil.which(name)


def _command(words: list[str]) -> list[str]:
    is_script = os.path.exists(words[0]) and not words[0].lower().endswith((".exe", ".bat", ".cmd"))
    if not is_script and (program := _find(words[0])):
        return [program, *words[1:]]
    return [sys.executable, *words]


def _isolating_flag(command: list[str]) -> str | None:
    """-E, -I or -S among Python's own options, which may be clustered, as in -uI."""
    words = iter(command[1:] if os.path.basename(command[0]).startswith("python") else [])
    for word in words:
        if not (option := re.fullmatch(r"-(?!$)([^cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)):
            break
        flags, takes_value, value = option.groups()
        if found := re.search("[EIS]", flags):
            return f"-{found[0]}"
        if takes_value in ("c", "m"):
            break
        if takes_value and not value:
            next(words, None)
    return None
