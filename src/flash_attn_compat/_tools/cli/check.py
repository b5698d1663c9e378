"""`check`: the self-test, as a table or as JSON. It exits with 1 if anything fails, and 2 if nothing could run."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import groupby

from tqdm import tqdm

from ..diagnostics import machine, self_test
from ..diagnostics.self_test import Item, Outcome
from . import info, options

_FEATURES = list(dict.fromkeys(name for family in self_test.FAMILIES for name in family.NAMES))
_SHORT = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    several: dict = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--json", action="store_true", help="print JSON, with every result and refusal")
    options.add_backend(parser)
    parser.add_argument("--device", type=options.device, help="only these; by default, all", **several)
    parser.add_argument("--dtype", type=options.clean, choices=self_test.DTYPES, help="only these", **several)
    parser.add_argument(
        "--feature", type=options.clean, choices=_FEATURES, metavar="FEATURE", help=", ".join(_FEATURES), **several
    )


def main(args: argparse.Namespace) -> int:
    results: dict[Item, Outcome] = {}
    with redirect_stdout(sys.stderr):  # vendors print as they load and compile
        description = machine.describe()
        items = self_test.items(args.device or machine.devices(), args.backend, args.feature, args.dtype)
        with tqdm(dict.fromkeys(items), "check", leave=False, mininterval=0.1 if sys.stderr.isatty() else 10) as bar:
            for item in bar:
                bar.set_postfix_str(_name(item), refresh=False)
                results[item] = self_test.run(item)

    counts = Counter(outcome.status for outcome in results.values())
    failed = sum(outcome.failed for outcome in results.values())
    ran = {item.backend for item, outcome in results.items() if outcome.status != "declined"}
    idle = [name for name in args.backend or ([] if ran else ["any backend"]) if name not in ran]
    if args.json:
        records = [_record(*pair) for pair in results.items()]
        report = {"passed": not (failed or idle), "counts": counts, "machine": description, "results": records}
        print(json.dumps(report, indent=2))
    else:
        print(info.render(description, evidence=False), *_tables(results), "", sep="\n")
        for item, outcome in results.items():
            if outcome.failed:
                print(f"FAIL {item.family.OP.title}, {_name(item)}: {outcome.detail}")
        print(f"{counts['ok']} passed, {failed} failed, {counts['declined']} declined (-) and left to other backends")
    if idle:
        print(f"error: nothing ran on {' or '.join(idle)}: it is unavailable, or declined every call", file=sys.stderr)
    return 1 if failed else 2 if idle else 0


def _column(item: Item) -> str:
    return f"{item.backend}/{item.instruction_set}" if item.instruction_set else item.backend


def _name(item: Item) -> str:
    return f"{_column(item)} on {item.device}, {item.feature}, {item.dtype}"


def _record(item: Item, outcome: Outcome) -> dict[str, object]:
    return {**item._asdict(), "family": item.family.OP.title, "device": str(item.device), **outcome._asdict()}


def _tables(results: dict[Item, Outcome]) -> Iterator[str]:
    for title, group in groupby(results, lambda item: f"{item.family.OP.title} on {item.device}"):
        cells: dict[str, dict[str, dict[str, Outcome]]] = {}
        for item in group:
            cells.setdefault(item.feature, {}).setdefault(_column(item), {})[item.dtype] = results[item]
        rows = [[title, *next(iter(cells.values()))]]
        rows += [[f"  {feature}", *map(_cell, columns.values())] for feature, columns in cells.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield ""
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(by_dtype: dict[str, Outcome]) -> str:
    if failed := [_SHORT[dtype] for dtype, outcome in by_dtype.items() if outcome.failed]:
        return f"FAIL {' '.join(failed)}"
    passed = [_SHORT[dtype] for dtype, outcome in by_dtype.items() if outcome.status == "ok"]
    return "ok" if len(passed) == len(by_dtype) else f"ok {' '.join(passed)}" if passed else "-"
