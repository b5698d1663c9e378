"""The measurements as text."""

from collections.abc import Iterator
from typing import Any

from .measure import Record


def render(results: dict[str, Any]) -> str:
    tables = (
        _table(lines(results[section])) for section, lines in _SECTIONS.items() if results.get(section)
    )  # fmt: skip
    notes = {
        f"{peer['name']} was skipped: {peer['skipped']}": None
        for record in results["comparisons"]
        for peer in record["peers"]
        if "skipped" in peer
    }
    return "\n\n".join(filter(None, [_machine(results["machine"]), *tables, "\n".join(notes)]))


def _machine(machine: dict[str, Any]) -> str:
    lines = [
        f"{machine['processor']} (family {machine['family']}), {machine['threads']} threads, "
        f"instruction set {machine['instruction_set']}, torch {machine['torch']}; {machine['targets']} targets"
    ]
    if "fp32_gflops" in machine:
        lines.append(
            f"Measured peak: {machine['fp32_gflops']:.0f} GFLOP/s in fp32, {machine['bf16_gflops']:.0f} in bf16. "
            f"Read bandwidth: {machine['read_gb_per_s']:.1f} GB/s"
        )
    return "\n".join([*lines, machine["gpu"]] if machine["gpu"] else lines)


def _comparisons(records: list[Record]) -> Iterator[list[str]]:
    yield ["row", "backend", "ms", "peer", "ms", "speedup", "target", "share of the limit"]
    for record in records:
        ours, share = [title(record), record["backend"] or "", _ms(record["ms"])], _limit(record.get("limit"))
        for cells in [_peer(peer) for peer in record["peers"] if "skipped" not in peer] or [["none", "", "", ""]]:
            yield [*ours, *cells, share]
            ours, share = [""] * 3, ""


def title(record: Record) -> str:
    return ", ".join(filter(None, [record["row"], record["variation"]]))


def _peer(peer: Record) -> list[str]:
    if "disagrees" in peer:
        return [peer["name"], "", "", f"DISAGREES by {peer['difference']:.1e}"]
    if "extra_us" in peer:
        lead, target = f"{peer['extra_us']:+.1f} us", f"+{peer['target_extra_us']:g} us"
    else:
        lead, target = f"{peer['speedup']:.2f}x", f"{peer['target'] or 0:.3g}x"
    return [peer["name"], _ms(peer["ms"]), lead, _verdict(target, peer["met"])]


def _limit(limit: Record | None) -> str:
    if limit is None:
        return ""
    share = f"{limit['share']:.0%} of {'bandwidth' if limit['of'] == 'read_gb_per_s' else 'peak'}"
    return f"{share}; {_verdict(format(limit['target'], '.0%'), limit['met'])}" if limit["target"] else share


def _scaling(records: list[Record]) -> Iterator[list[str]]:
    yield ["threads", *(str(step["threads"]) for step in records[0]["steps"])]
    for record in records:
        yield [record["row"], *(f"{_ms(step['ms'])} ms, {step['speedup']:.2f}x" for step in record["steps"])]


def _growth(records: list[Record]) -> Iterator[list[str]]:
    yield ["ten times the tokens", "tokens", "ms", "added MB", "time", "work"]
    for record in records:
        columns = map(str, record["tokens"]), map(_ms, record["ms"]), map(_mb, record["added_mb"])
        work = f"{record['work']:.1f}x"
        yield [
            record["row"],
            *map(" to ".join, columns),
            f"{record['time']:.1f}x",
            _verdict(work, record["met"]) or work,
        ]


def _memory(records: list[Record]) -> Iterator[list[str]]:
    yield [f"windowed training, {records[0]['shape']}", "added MB", "target"]
    for record in records:
        verdict = record.get("skipped") or _verdict(f"under {record['target_mb']}", record["met"])
        yield [record["backend"], _mb(record.get("added_mb")), verdict]


def _overhead(records: list[Record]) -> Iterator[list[str]]:
    yield ["the smallest call", "us"]
    for record in records:
        yield from ([kind, f"{us:.1f}"] for kind, us in record["us"].items())


def _verdict(target: str, met: bool | None) -> str:
    return "" if met is None else f"{target} {'met' if met else 'MISSED'}"


def _ms(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.3g}"


def _mb(megabytes: float | None) -> str:
    return "-" if megabytes is None else f"{megabytes:.0f}"


def _table(lines: Iterator[list[str]]) -> str:
    cells = list(lines)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


_SECTIONS = {
    "comparisons": _comparisons,
    "overhead": _overhead,
    "scaling": _scaling,
    "growth": _growth,
    "memory": _memory,
}
