"""`python -m flash_attn_compat`. Each command is a module of this package, imported only when it runs."""

import argparse
import os
from importlib import import_module

from ..._integrations.options import ENVIRONMENT_VARIABLE

_PROGRAM = "python -m flash_attn_compat"
_COMMANDS = {
    "info": "show this machine's devices and backends (the default)",
    "check": "test every available backend and feature against a float64 reference",
    "replay": "run a call that verify mode saved",
    "bench": "time the kernels against their peers",
    "run": "run a program with `import flash_attn` served by this package",
    "provide": "install a placeholder named flash-attn, and keep the options of `run` for this environment",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        _PROGRAM,
        usage="%(prog)s [command] [arguments ...]",
        epilog="commands:\n" + "\n".join(f"  {name:9}{summary}" for name, summary in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS, help="each has a --help of its own")
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help")):
        argv = ["info", *argv]
    name = parser.parse_args(argv[:1]).command
    try:
        _check_environment()
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")

    command = import_module(f".{name}", __name__)
    try:
        if name == "run":  # the rest is another program's command line
            return int(command.main(argv[1:]))
        parser = argparse.ArgumentParser(f"{_PROGRAM} {name}", description=f"{name}: {_COMMANDS[name]}")
        command.add_arguments(parser)
        return int(command.main(parser.parse_args(argv[1:])))
    except KeyboardInterrupt:
        return 130


def _check_environment() -> None:
    if not any(name.startswith("FLASH_ATTN_COMPAT_") and name != ENVIRONMENT_VARIABLE for name in os.environ):
        return  # and `run` has not imported torch
    from ..._backends import cpu
    from ..._core.dispatch.router import current_pin
    from ..diagnostics.verification import from_environment

    current_pin(None)
    from_environment()
    if cpu.instruction_sets():
        cpu.instruction_set()
