"""The speed-ups as a bar chart. Importing this needs matplotlib."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .report import fastest_first, title


def save(results: dict[str, Any], path: Path) -> None:
    bars = {
        f"{title(record)} vs {peer['name']}": peer["speedup"]
        for record in results["comparisons"]
        for peer in fastest_first(record)[:1]
    }
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for y, speedup in enumerate(bars.values()):
        axes.barh(y, speedup - 1, left=1, height=0.7, color="#2a7f62" if speedup >= 1 else "#c8553d")
        axes.text(max(speedup, 1) * 1.03, y, f"{speedup:.2f}x", va="center", fontsize=9)
    axes.set_yticks(range(len(bars)), list(bars))
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    reach = [1, *bars.values()]
    axes.set_xlim(min(reach) / 1.2, max(reach) * 1.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("The fastest peer's time over ours")
    machine = results["machine"]
    processor = f"{machine['processor']}, {machine['threads']} threads, {machine['instruction_set']}"
    figure.suptitle(f"flash_attn_compat on {machine['gpu'] or processor}")
    figure.savefig(path, dpi=130)
