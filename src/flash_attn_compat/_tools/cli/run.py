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
from pathlib import Path

from ..._integrations.installation import pass_to_children
from ..._integrations.options import ENVIRONMENT_VARIABLE, OPTIONS, decode, encode
from ..._integrations.pip.placeholder import IN_BUILDS, STARTUP, has_real_package, kept_options, placeholder_version
from .install_options import add_options, chosen_options


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m flash_attn_compat run",
        usage="%(prog)s [options] (script.py | -m module | -c code | command) [arguments ...]",
        description="Run a Python program, and the processes that it starts, with `import flash_attn` served by us.",
        allow_abbrev=False,
    )
    add_options(parser)
    start = next((i for i in range(len(argv)) if not _is_ours(argv, i)), len(argv))
    args, unknown = parser.parse_known_args([word for word in argv[:start] if word != "--"])
    if unknown:
        known = ", ".join(option.flag for option in OPTIONS.values())
        parser.error(f"unrecognized arguments: {' '.join(unknown)}; the options are {known}")
    if start == len(argv):
        parser.error("there is nothing to run; give a script, a command, or -m and a module")
    try:
        options = chosen_options(args)
        command = _for_installer(_for_python(_command(argv[start:])))
    except ValueError as error:
        parser.error(str(error))

    os.environ[ENVIRONMENT_VARIABLE] = encode(options)
    os.environ[IN_BUILDS] = "" if has_real_package() else kept_options() or encode({})
    pass_to_children()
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
    is_name = i > 0 and any(option.choices and argv[i - 1] == option.flag for option in OPTIONS.values())
    return is_name or word.startswith("--") or word == "-h"


def _find(name: str) -> str | None:
    """A command such as torchrun, from this environment even if it is not activated."""
    folders = os.pathsep.join([os.path.dirname(sys.executable), sysconfig.get_path("scripts")])
    return shutil.which(name, path=folders) or shutil.which(name)


def _command(words: list[str]) -> list[str]:
    if not _is_script(Path(words[0])) and (program := _find(words[0])):
        return [program, *words[1:]]
    if not words[0].startswith("-") and not os.path.exists(words[0]):
        raise ValueError(f"there is no file or command named {words[0]!r}")
    return [sys.executable, *words]


def _is_script(path: Path) -> bool:
    """Whether it is for this Python to run, and not a program or a script of the shell's."""
    if not os.path.isfile(path) or path.suffix in (".py", ".pyc", ".pyz", ".zip"):
        return os.path.exists(path)
    with path.open("rb") as file:
        first = file.readline(200)
    if first.startswith(b"#!"):  # a command that lies beside its own Python belongs to that environment
        interpreter = Path(os.fsdecode(first[2:].strip()))
        return b"python" in first and interpreter.parent.resolve() != path.resolve().parent
    return b"\0" not in first and path.suffix.lower() not in (".exe", ".bat", ".cmd")


def _for_python(command: list[str]) -> list[str]:
    """Refuses the options that isolate a Python, and goes round the `._pth` file that does the same."""
    python, *words = command
    if not os.path.basename(python).startswith("python"):
        return command
    own = []
    while words and (option := re.fullmatch(r"-(?![-]|$)([^cmWX]*)([cmWX]?)(.*)", words[0], re.DOTALL)):
        flags, letter, value = option.groups()  # they may be clustered, as in -uIm
        if found := re.search("[EIS]", flags):
            raise ValueError(f"-{found[0]} stops Python from loading the alias; call flash_attn_compat.install()")
        if letter in ("c", "m"):
            own += [f"-{flags}"] * bool(flags)
            words[:1] = [f"-{letter}", *[value] * bool(value)]
            break
        count = 2 if letter and not value else 1
        own, words = own + words[:count], words[count:]
    if words and any(Path(python).parent.glob("*._pth")):
        return [python, *own, str(STARTUP / "_flash_attn_compat_launch.py"), *words]
    return command


def _for_installer(command: list[str]) -> list[str]:
    """Provides the version that the project names, so that uv or poetry need not fetch it or prepare its build."""
    words = command[2:] if command[1:2] == ["-m"] else [Path(command[0]).stem, *command[1:]]
    if words[:1] not in (["uv"], ["poetry"]) or sys.prefix == sys.base_prefix:
        return command
    from ..._integrations.pip.releases import wanted_in
    from .provide import provide

    if (wanted := wanted_in(Path())) and wanted[0] != placeholder_version() and not has_real_package():
        print(provide(None, decode(kept_options() or "")), file=sys.stderr)
    # Or else uv would remove this package, which the project does not list.
    return [*command, "--inexact"] if words[:2] == ["uv", "sync"] and "--inexact" not in words else command
