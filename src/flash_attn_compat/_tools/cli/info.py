"""`info`: what this machine has, and why a backend cannot be used."""

import argparse
import json
import textwrap
from typing import Any

from ..._integrations.options import decode, flags
from ..._integrations.pip.placeholder import kept_options, placeholder_version
from ..diagnostics.machine import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    machine = describe() | {"provide": {"version": placeholder_version(), "options": decode(kept_options() or "")}}
    print(json.dumps(machine, indent=2) if args.json else render(machine, evidence=True))
    return 0


def render(machine: dict[str, Any], evidence: bool) -> str:
    lines = [
        ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        f"Python {machine['python']} on {machine['platform']}",
        *(f"{name}={value}" for name, value in machine["environment"].items()),
        *_provided(),
        "",
        "Devices",
        *(_entry(device, name) for device, name in machine["devices"].items()),
    ]
    for family, states in machine["backends"].items():
        lines += ["", f"Backends for {family}, in order of preference"]
        for name, state in states.items():
            lines.append(_entry(name, _status(state)))
            if not state["unavailable"]:
                lines += [_entry("", note) for note in (*state["details"], *[state["verified"]] * evidence)]
    return "\n".join(lines)


def _provided() -> list[str]:
    version, kept = placeholder_version(), kept_options()
    if not (version or kept):
        return []
    what = "flash-attn is the placeholder that `provide` installed" if version else "`provide` has hidden flash-attn"
    return [f"{what}, with {flags(decode(kept or '')) or 'no options'}; `provide --undo` undoes that"]


def _status(state: dict[str, Any]) -> str:
    no_device = "" if state["devices"] else f"PyTorch sees no {' or '.join(state['runs_on'])} device"
    if state["unavailable"]:
        return f"unavailable: {no_device and no_device + ', and '}{state['unavailable']}"
    return f"unused: {no_device}" if no_device else f"ready on {', '.join(state['devices'])}"


def _entry(name: str, text: str) -> str:
    return textwrap.fill(
        text, 120, initial_indent=f"  {name:12}", subsequent_indent=" " * 14,
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip
