"""Time our kernels beside their peers, and print the ratios as Markdown tables."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from ..._backends import cpu
from ..._core.attention.op import ATTENTION
from ..bench import machine, measure, report
from ..bench.rows import ROWS, Row

_OVERHEAD = "overhead"
_TABLES = {name: row.table for name, row in ROWS.items()} | {_OVERHEAD: "kernels"}
_SECONDS = {"kernels": 1, "sweep": 0.3, "serving": 0.3, "models": 2}  # for each contender in a row of that table
_KERNELS = [name for name, table in _TABLES.items() if table == "kernels"]
_CHOICES = (
    f"the rows are {', '.join(_KERNELS)}, sweep-*, serving-* and model-*, and the tables are {', '.join(_SECONDS)}"
)
_PLOT_FORMATS = (".png", ".svg", ".pdf")


class Step(NamedTuple):
    section: str
    label: str
    run: Callable[[], measure.Record]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", type=_rows, help=f"names or patterns (default: kernels); {_CHOICES}")
    add("--nearby", action="store_true", help="also odd lengths, groups of 3 and 7 heads, and a head size of 80")
    add("--scaling", action="store_true", help="also our time from one thread up")
    add("--growth", action="store_true", help="also our time and memory at ten times the tokens")
    add("--peer", action="append", metavar="NAME", help="only the peers whose names contain this; may be repeated")
    add("--no-peers", action="store_true", help="time only our own calls")
    add("--quick", action="store_true", help="small sizes, which show that the benchmark runs but not how fast")
    add("--seconds", type=partial(_positive, float), help="the time for each contender in a row (default: 0.3 to 2)")
    add("--threads", type=partial(_positive, int), help="by default, PyTorch's")
    add("--instruction-set", choices=cpu.instruction_sets(), help="by default, the best")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--plot", type=_plot_path, metavar="FILE", help=f"draw the speedups in a {', '.join(_PLOT_FORMATS)} file")


def main(args: argparse.Namespace) -> int:
    """1 if a peer's result differs from ours. A slow row is only reported, because timings vary."""
    names = [name for names in args.rows for name in names] or _rows("kernels")
    rows = [row._replace(peers=_peers(row, args)) for name, row in ROWS.items() if name in names]
    with ExitStack() as stack:
        if args.instruction_set:
            stack.enter_context(cpu.use_instruction_set(args.instruction_set))
        if args.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(args.threads)
        devices = {row.shape.device for row in rows}
        facts = machine.describe("cuda" if "cuda" in devices else "cpu") | machine.measure_limits()
        results: dict[str, Any] = {"machine": facts, "quick": args.quick, "comparisons": []}
        steps = list(_steps(rows, args, facts))
        if _OVERHEAD in names:
            steps.append(Step(_OVERHEAD, _OVERHEAD, partial(measure.overhead, _seconds("kernels", args))))
        with tqdm(steps, file=sys.stderr, leave=False, disable=None) as progress:
            for step in progress:
                progress.set_description(step.label)
                with step.setting():
                    results.setdefault(step.section, []).append(step.run())
    print(json.dumps(results, indent=2) if args.json else report.render(results))
    if args.plot:
        import_module("..bench.plot", __package__).save(results, args.plot)
    return int(any("disagrees" in peer for record in results["comparisons"] for peer in record["peers"]))


def _steps(rows: list[Row], args: argparse.Namespace, facts: dict[str, Any]) -> Iterator[Step]:
    for row in rows:
        shape, seconds = row.shape.shrunk() if args.quick else row.shape, _seconds(row.table, args)
        step = partial(Step, label=row.name, setting=row.setting)
        for variation, varied in {"": shape, **(shape.nearby() if args.nearby else {})}.items():
            yield step("comparisons", run=partial(measure.compare, row, varied, variation, seconds, facts))
        if args.scaling and shape.device == "cpu":
            yield step("scaling", run=partial(measure.thread_scaling, row, shape, seconds))
        if args.growth and row.grows:
            yield step("growth", run=partial(measure.growth, row, shape, seconds))
    for backend in ATTENTION.backends if args.growth else ():
        if backend.serves("cpu"):
            yield Step("memory", f"memory on {backend.name}", partial(measure.memory, backend.name, args.quick))


def _seconds(table: str, args: argparse.Namespace) -> float:
    return args.seconds or (0.002 if args.quick else _SECONDS[table])


def _peers(row: Row, args: argparse.Namespace) -> tuple[str, ...]:
    wanted = [] if args.no_peers else args.peer or [""]
    return tuple(name for name in row.peers if any(part.lower() in name.lower() for part in wanted))


def _can_run(name: str) -> bool:
    return name == _OVERHEAD or ROWS[name].shape.device == "cpu" or torch.cuda.is_available()


def _rows(pattern: str) -> list[str]:
    clean = pattern.strip().lower().replace("_", "-")
    if not (names := [name for name, table in _TABLES.items() if clean == table or fnmatchcase(name, clean)]):
        raise argparse.ArgumentTypeError(f"no row matches {pattern!r}; {_CHOICES}")
    if not (runnable := list(filter(_can_run, names))):
        raise argparse.ArgumentTypeError(f"{pattern} needs a CUDA device, and PyTorch finds none")
    if any(_TABLES[name] == "models" for name in names) and util.find_spec("transformers") is None:
        raise argparse.ArgumentTypeError(f"{pattern} needs transformers; pip install transformers")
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
