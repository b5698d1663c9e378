"""Time our kernels beside their peers, and compare the ratios with this processor's targets."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from fnmatch import filter as matching
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .. import backends
from ..backends.cpu import extension
from ..bench import machine, measure, report
from ..bench.rows import ROWS, Row

_OVERHEAD = "overhead"
_NAMES = [*ROWS, _OVERHEAD]
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", type=_rows, help=f"names or patterns; by default all that can run here: {', '.join(_NAMES)}")
    add("--nearby", action="store_true", help="also odd lengths, groups of 3 and 7 heads, and a head size of 80")
    add("--scaling", action="store_true", help="also our time from one thread up")
    add("--growth", action="store_true", help="also our time and memory at ten times the tokens")
    add("--no-peers", action="store_true", help="time only our own calls")
    add("--quick", action="store_true", help="small sizes, which show that the benchmark runs but not how fast")
    add("--seconds", type=partial(_positive, float), help="the time for each contender in a row (default: 2)")
    add("--threads", type=partial(_positive, int), help="by default, PyTorch's")
    add("--instruction-set", choices=extension.instruction_sets(), help="by default, the best")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--plot", type=_plot_path, metavar="FILE", help=f"draw the speedups in a {', '.join(_PLOT_FORMATS)} file")


def main(args: argparse.Namespace) -> int:
    """1 if a peer's result differs from ours. A missed target is only reported: timings vary."""
    names = [name for names in args.rows for name in names] or [name for name in _NAMES if _can_run(name)]
    rows = [row._replace(speedups={}) if args.no_peers else row for name, row in ROWS.items() if name in names]
    with ExitStack() as stack:
        if args.instruction_set:
            stack.enter_context(extension.use_instruction_set(args.instruction_set))
        if args.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(args.threads)
        devices = {row.shape.device for row in rows}
        facts = machine.describe("cuda" if "cuda" in devices else "cpu") | machine.measure_limits()
        results: dict[str, Any] = {"machine": facts, "quick": args.quick, "comparisons": []}
        settings = measure.Settings(args.seconds or (0.002 if args.quick else 2), facts)
        steps = list(_steps(rows, args, settings))
        if _OVERHEAD in names:
            steps.append((_OVERHEAD, _OVERHEAD, partial(measure.overhead, settings)))
        with tqdm(steps, file=sys.stderr, leave=False, disable=None) as progress:
            for section, label, step in progress:
                progress.set_description(label)
                results.setdefault(section, []).append(step())
    print(json.dumps(results, indent=2) if args.json else report.render(results))
    if args.plot:
        import_module("..bench.plot", __package__).save(results, args.plot)
    return int(any("disagrees" in peer for record in results["comparisons"] for peer in record["peers"]))


def _steps(
    rows: list[Row], args: argparse.Namespace, settings: measure.Settings
) -> Iterator[tuple[str, str, Callable[[], measure.Record]]]:
    """Each measurement's section, label and function."""
    for row in rows:
        shape = row.shape.shrunk() if args.quick else row.shape
        for variation, varied in {"": shape, **(shape.nearby() if args.nearby else {})}.items():
            yield "comparisons", f"{row.name} {variation}", partial(measure.compare, row, varied, variation, settings)
        if args.scaling and shape.device == "cpu":
            yield "scaling", f"{row.name} by threads", partial(measure.thread_scaling, row, shape, settings)
        if args.growth and row.grows:
            yield "growth", f"{row.name} by tokens", partial(measure.growth, row, shape, settings)
    for backend in backends.load_all() if args.growth else ():
        if backend.serves(torch.device("cpu")):
            yield "memory", f"memory on {backend.name}", partial(measure.memory, backend.name, args.quick)


def _can_run(name: str) -> bool:
    return name == _OVERHEAD or ROWS[name].shape.device == "cpu" or torch.cuda.is_available()


def _rows(pattern: str) -> list[str]:
    if not (names := matching(_NAMES, pattern.strip().lower().replace("_", "-"))):
        raise argparse.ArgumentTypeError(f"no row matches {pattern!r}; the rows are {', '.join(_NAMES)}")
    if not (runnable := list(filter(_can_run, names))):
        raise argparse.ArgumentTypeError(f"{pattern} needs a CUDA device, and PyTorch finds none")
    return runnable


def _positive(kind: type, text: str) -> Any:
    try:
        if 0 < (value := kind(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive {'whole number' if kind is int else 'number'}")


def _plot_path(text: str) -> Path:
    """Checked before the minutes of measuring."""
    path = Path(text)
    if path.suffix.lower() not in _PLOT_FORMATS or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a {', '.join(_PLOT_FORMATS)} file in a folder that exists")
    if util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a plot needs matplotlib; pip install matplotlib")
    return path
