"""Writes the docs' tables and plot from the recorded results: `python -m benchmarks.report`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "h100.json"
LAYER_RESULTS = RESULTS.with_name("h100-layers.json")
PAGE = ROOT / "docs" / "performance.md"
BEGIN, END = "<!-- begin: python -m benchmarks.report -->\n", "<!-- end -->\n"

_PEERS = {
    "vllm": "vLLM",
    "fa3": "FlashAttention-3",
    "flashkda": "FlashKDA",
    "fla": "flash-linear-attention",
    "flashmla": "FlashMLA",
    "vllm-steps": "vLLM's steps",
    "vllm-triton": "vLLM's Triton kernel",
    "xla": "our `xla`",
}


def markdown(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    shrunk = f" Lengths and heads are divided by {results['shrink']}." * (results["shrink"] > 1)
    speeds = _table(
        (
            "Workload",
            "Backend",
            "µs",
            "Peer",
            "Peer µs",
            "Speed-up",
            "Error",
            "Compile s",
            "Temp MiB",
        ),
        (
            (
                f"`{row['workload']}`",
                row["backend"],
                f"{row['us']:.1f}",
                _PEERS[row["peer"]],
                f"{row['peer_us']:.1f}",
                f"**{row['peer_us'] / row['us']:.2f}**",
                f"{row['error']:.0e}" if row["error"] else "0",
                f"{row['compile_s']:.1f}",
                f"{row['temp_bytes'] / 2**20:.1f}",
            )
            for row in results["rows"]
        ),
    )
    growth = _table(
        ("Change", "Call", "Before µs", "After µs", "Ratio", "Zeroing alone µs"),
        (
            (
                *row["name"].split("/"),
                f"{row['base_us']:.1f}",
                f"{row['grown_us']:.1f}",
                f"{row['grown_us'] / row['base_us']:.2f}",
                str(row.get("zeroing_us", "")),
            )
            for row in results["scaling"]
        ),
    )
    return (
        f"{results['device']}; {versions}. Times are {results['timer']}.{shrunk}\n\n"
        f"{speeds}\n{growth}\n"
        f"Planning 256 requests takes {results['planning_host_us']:.0f} µs on the host. Planning, "
        f"sending and waiting for one plan takes {results['planning_us']:.0f} µs, and "
        f"{results['planning_run_us']:.0f} µs each in a run of 100 that is waited for at its end.\n"
    )


def page(results: dict[str, Any]) -> str:
    before, rest = PAGE.read_text(encoding="utf-8").split(BEGIN)
    layers = _layers(json.loads(LAYER_RESULTS.read_text(encoding="utf-8")))
    return before + BEGIN + markdown(results) + layers + END + rest.split(END)[1]


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in reversed(results["rows"]) if row["peer"] != "xla"] or results["rows"]
    figure = Figure(figsize=(8, 1 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer, label in _PEERS.items():
        if own := {
            i: row["peer_us"] / row["us"] for i, row in enumerate(rows) if row["peer"] == peer
        }:
            bars = axes.barh(list(own), list(own.values()), label=label.replace("`", ""))
            axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.set_yticks(range(len(rows)), [row["workload"] for row in rows])
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlabel="Speed-up: the peer's time ÷ ours", title=results["device"])
    axes.margins(x=0.1, y=0.01)
    axes.legend(title="Peer", loc="lower right")
    figure.savefig(path, dpi=110)


def _layers(results: dict[str, Any]) -> str:
    def rows(prefix: str) -> list[tuple[str, Any]]:
        return [(n.removeprefix(prefix), row) for n, row in results.items() if n.startswith(prefix)]

    def stack(name: str, row: dict[str, Any]) -> tuple[str, ...]:
        graph = "yes" if row["launches"]["one_cuda_graph"] else "no"
        return name, f"{row['ms']:.1f}", f"{row['tokens_per_s']:,}", graph

    stacks = _table(
        ("Step of 24 layers", "ms", "New tokens a second", "One CUDA graph"),
        (stack(*row) for row in rows("stack/")),
    )
    layers = _table(
        ("Layer", "µs", "Its kernels and projections, µs", "Ratio"),
        ((n, str(r["us"]), str(r["parts_us"]), f"{r['ratio']:.2f}") for n, r in rows("layer/")),
    )
    gains = "; ".join(f"{name}, {gain}" for name, gain in results["speed-ups"].items())
    planning = results["planning"]
    extra = planning["step_with_new_plan_us"] / planning["step_us"] - 1
    return (
        f"\n## Layers\n\n{stacks.strip()}\n\nSpeed-ups: {gains}.\n\n"
        f"Planning takes {planning['plan_us']:.0f} µs, or {planning['share']:.1%} of the unrolled "
        f"decode step. Planning, sending the plan and then stepping, with no overlap, takes "
        f"{extra:.1%} longer than the step alone.\n\n{layers.strip()}\n"
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def main() -> None:
    results = json.loads(RESULTS.read_text(encoding="utf-8"))
    PAGE.write_text(page(results), encoding="utf-8")
    plot(results, PAGE.with_name("speedups.png"))


if __name__ == "__main__":
    main()
