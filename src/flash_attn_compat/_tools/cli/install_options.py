"""The options of `install()`, as `run` and `provide` take them."""

import argparse
from typing import Any

from ..._integrations.options import OPTIONS, Options, checked


def add_options(parser: argparse.ArgumentParser) -> None:
    for name, option in OPTIONS.items():
        form: dict[str, Any] = {"action": "store_true", "help": option.help}
        if option.choices:
            form = {"action": "append", "metavar": "NAME", "help": f"{option.help}: {', '.join(option.choices)}"}
        elif name == "redirect_cuda":
            form |= {"action": "store", "nargs": "?", "const": True, "default": False, "metavar": "DEVICE"}
        parser.add_argument(option.flag, dest=name, **form)


def chosen_options(args: argparse.Namespace) -> Options:
    return checked({name: getattr(args, name) for name in OPTIONS})
