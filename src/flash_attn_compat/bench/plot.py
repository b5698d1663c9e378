"""The speedups as a bar chart. Importing this needs matplotlib."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .report import title

_COLOURS = {True: "#2a7f62", False: "#c8553d", None: "#7a869a"}  # by whether the target is met


def save(results: dict[str, Any], path: Path) -> None:
    bars = [(record, peer) for record in results["comparisons"] for peer in record["peers"] if "speedup" in peer]
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for y, (_, peer) in enumerate(bars):
        speedup, target = peer["speedup"], peer["target"]
        axes.barh(y, speedup - 1, left=1, height=0.7, color=_COLOURS[peer["met"]])
        axes.text(max(speedup, target or 1, 1) * 1.06, y, f"{speedup:.2f}x", va="center", fontsize=9)
        if target:
            axes.vlines(target, y - 0.45, y + 0.45, color="black")
    axes.set_yticks(range(len(bars)), [f"{title(record)} vs {peer['name']}" for record, peer in bars])
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    reach = [1, *(value for _, peer in bars for value in (peer["speedup"], peer["target"] or 1))]
    axes.set_xlim(min(reach) / 1.2, max(reach) * 1.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("The peer's time over ours. A black mark is the target, and a red bar misses it.")
    machine = results["machine"]
    processor = f"{machine['processor']}, {machine['threads']} threads, {machine['instruction_set']}"
    figure.suptitle(f"flash_attn_compat on {machine['gpu'] or processor}")
    figure.savefig(path, dpi=130)
