"""Options that several commands take."""

import argparse

import torch

from ..._core.dispatch.router import BACKEND_NAMES
from ..._integrations.devices import devices


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", nargs="+", action="extend", default=[], type=clean, choices=BACKEND_NAMES,
        help="only these; by default, all that are available",
    )  # fmt: skip


def clean(word: str) -> str:
    return word.strip().lower()


def device(word: str) -> torch.device:
    """One of this machine's. A type alone is its first device."""
    present = devices()
    for candidate in present:
        if clean(word) in (str(candidate), candidate.type, f"{candidate.type}:{candidate.index or 0}"):
            return candidate
    raise argparse.ArgumentTypeError(f"this machine has no {word!r} (choose from {', '.join(map(str, present))})")
