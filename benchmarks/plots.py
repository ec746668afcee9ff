"""The performance page's plots."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def speedups(rows: dict[str, tuple[str, float]], device: str, path: Path) -> None:
    """`rows` has each workload's peer, and our speed-up over it."""
    figure = Figure(figsize=(8, 1 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(rows), [speedup for _, speedup in rows.values()])
    labels = (f"{speedup:.2f} × {peer.replace('`', '')}" for peer, speedup in rows.values())
    axes.bar_label(bars, list(labels), padding=2, fontsize="small")
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlabel="Speed-up: the fastest peer's time ÷ ours", title=device)
    axes.margins(x=0.5, y=0.01)
    figure.savefig(path, dpi=110)


def sweeps(families: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for family, rows in families.items():
        points = [(row["floor_us"], row["us"][row["auto"]]) for row in rows.values()]
        floors, times = zip(*points, strict=True)
        axes.scatter(floors, times, s=18, label=family)
    axes.set(xscale="log", yscale="log", xlabel="Floor, µs", ylabel='Time on "auto", µs')
    ends = [1, axes.get_xlim()[1]]
    for factor, style in ((1, "-"), (2, "--"), (4, ":")):
        line = [factor * x for x in ends]
        axes.plot(ends, line, "k" + style, linewidth=0.8, label=f"{factor} × floor")
    axes.legend()
    figure.savefig(path, dpi=110)
