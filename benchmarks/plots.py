"""The performance page's plots."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def speedups(results: dict[str, Any], peers: dict[str, str], path: Path) -> None:
    rows = [row for row in reversed(results["rows"]) if row["peer"] != "xla"] or results["rows"]
    figure = Figure(figsize=(8, 1 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer, label in peers.items():
        if own := {
            i: row["peer_us"] / row["us"] for i, row in enumerate(rows) if row["peer"] == peer
        }:
            bars = axes.barh(list(own), list(own.values()), label=label.replace("`", ""))
            axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.set_yticks(range(len(rows)), [row["workload"] for row in rows])
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlabel="Speed-up: the peer's time ÷ ours", title=results["device"])
    axes.margins(x=0.1, y=0.01)
    axes.legend(title="Peer", loc="upper right")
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
