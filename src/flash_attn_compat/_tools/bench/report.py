"""The measurements as Markdown."""

import statistics
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from .measure import Record

Lines = Iterator[list[str]]


def render(results: dict[str, Any]) -> str:
    comparisons = results["comparisons"]
    sections = results | {table: [x for x in comparisons if x["table"] == table] for table in _COMPARISONS}
    sections["peaks"] = [record for record in comparisons if "added_mb" in record]
    tables = [_table(lines(sections[name])) for name, lines in (_COMPARISONS | _OTHERS).items() if sections.get(name)]
    notes = dict.fromkeys(note for record in comparisons for note in _notes(record))
    summaries = [_summary(sections[table]) for table in ("sweep", "serving")]
    return "\n\n".join(filter(None, [_machine(results["machine"]), *tables, *summaries, *notes]))


def title(record: Record) -> str:
    return ", ".join(filter(None, [record["row"], record["variation"]]))


def fastest_first(record: Record) -> list[Record]:
    """The peers that were timed."""
    return sorted((peer for peer in record["peers"] if "ms" in peer), key=lambda peer: peer["ms"])


def _machine(machine: dict[str, Any]) -> str:
    family = f" (family {machine['family']})" if machine["family"] else ""
    text = (
        f"{machine['gpu'] or machine['processor']}{family}, {machine['threads']} threads, "
        f"instruction set {machine['instruction_set']}, torch {machine['torch']}."
    )
    if "fp32_gflops" in machine:
        text += (
            f"\nMeasured limits: {machine['fp32_gflops']:.0f} GFLOP/s for fp32, {machine['bf16_gflops']:.0f} for bf16, "
            f"{machine['fp16_gflops']:.0f} for fp16, and reads at {machine['read_gb_per_s']:.1f} GB/s."
        )
    return text


def _kernels(records: list[Record]) -> Lines:
    yield ["Row", "Workload", "Ours, ms", "Fastest peer", "Speed-up", "Over the others", "Share of the limit"]
    for record in records:
        others = "; ".join(f"{peer['name']} {peer['speedup']:.2f}x" for peer in fastest_first(record)[1:])
        share = ""
        if limit := record.get("limit"):
            share = f"{limit['share']:.0%} of {'bandwidth' if limit['of'] == 'read_gb_per_s' else 'peak'}"
        yield [title(record), record["about"], *_contest(record), others, share]


def _by_dtype(records: list[Record]) -> Lines:
    """One line for the rows that differ only in dtype."""
    dtypes = list(dict.fromkeys(record["dtype"] for record in records))
    columns = "Fastest peer", "Speed-up", "Attention's share"
    yield ["Row", "Workload", *(cell for name in dtypes for cell in (f"Ours in {name}, ms", *columns))]

    def line_of(record: Record) -> tuple[str, str]:
        return record["row"].removesuffix(f"-{record['dtype']}"), record["about"]

    for line, group in groupby(records, line_of):
        contests = {x["dtype"]: [*_contest(x), _percent(x.get("attention_share"))] for x in group}
        yield [*line, *(cell for name in dtypes for cell in contests.get(name, [""] * 4))]


def _contest(record: Record) -> list[str]:
    """Our time, the fastest peer with its time, and the ratio."""
    if not (peers := fastest_first(record)):
        return [_ms(record["ms"]), "", ""]
    return [_ms(record["ms"]), f"{peers[0]['name']}: {_ms(peers[0]['ms'])}", f"{peers[0]['speedup']:.2f}x"]


def _summary(sweep: list[Record]) -> str:
    lines = []
    for dtype in dict.fromkeys(record["dtype"] for record in sweep):
        speedups = {title(x): peer["speedup"] for x in sweep if x["dtype"] == dtype for peer in fastest_first(x)[:1]}
        if speedups:
            worst = min(speedups, key=speedups.__getitem__)
            lines.append(
                f"In {dtype} we are faster on {sum(x > 1 for x in speedups.values())} of {len(speedups)} shapes. "
                f"The geometric mean is {statistics.geometric_mean(speedups.values()):.2f}x, "
                f"and the lowest is {speedups[worst]:.2f}x ({worst})."
            )
    return "\n".join(lines)


def _notes(record: Record) -> Iterator[str]:
    if record["backend"] not in (None, "cpu"):
        yield f"Some rows ran on the {record['backend']} backend; --json says which."
    for peer in record["peers"]:
        if "skipped" in peer:
            yield f"{peer['name']} was skipped: {peer['skipped']}"
        elif "disagrees" in peer:
            yield f"{peer['name']} DISAGREES with us on {title(record)}, by {peer['difference']:.1e}."


def _peaks(records: list[Record]) -> Lines:
    yield ["Row", "Our added memory, MB", "The peers'"]
    for record in records:
        megabytes = {name: _mb(added) for name, added in record["added_mb"].items()}
        yield [title(record), megabytes.pop("ours"), "; ".join(map(": ".join, megabytes.items()))]


def _overhead(records: list[Record]) -> Lines:
    yield ["The smallest call", *records[0]["us"]]
    yield ["Microseconds", *(f"{us:.1f}" for us in records[0]["us"].values())]


def _scaling(records: list[Record]) -> Lines:
    yield ["Threads", *(str(step["threads"]) for step in records[0]["steps"])]
    for record in records:
        yield [record["row"], *(f"{_ms(step['ms'])} ms, {step['speedup']:.2f}x" for step in record["steps"])]


def _growth(records: list[Record]) -> Lines:
    yield ["Row", "Tokens", "Time, ms", "Added memory, MB", "Growth in time", "Growth in work"]
    for record in records:
        columns = map(str, record["tokens"]), map(_ms, record["ms"]), map(_mb, record["added_mb"])
        yield [record["row"], *map(" to ".join, columns), f"{record['time']:.1f}x", f"{record['work']:.1f}x"]


def _memory(records: list[Record]) -> Lines:
    yield [f"Windowed training, {records[0]['shape']}", "Added memory, MB"]
    for record in records:
        yield [record["backend"], record.get("skipped") or _mb(record["added_mb"])]


def _ms(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.3g}"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _mb(megabytes: float | None) -> str:
    return "-" if megabytes is None else f"{megabytes:.0f}"


def _table(lines: Lines) -> str:
    """Padded, so that it reads well in a terminal too. Empty columns are left out."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    header, *body = zip(*columns, strict=True)
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in (header, rule, *body))


_COMPARISONS: dict[str, Callable[[list[Record]], Lines]] = {
    "kernels": _kernels,
    "models": _by_dtype,
    "sweep": _by_dtype,
    "serving": _by_dtype,
}
_OTHERS = {"peaks": _peaks, "overhead": _overhead, "scaling": _scaling, "growth": _growth, "memory": _memory}
