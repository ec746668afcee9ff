"""Writes the docs' tables and plot from the recorded results: `python -m benchmarks.report`."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.cliffs.limits import LARGE_US, MAX_RATIO
from benchmarks.peers.quoted import QUOTED

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "h100.json"
LAYER_RESULTS = RESULTS.with_name("h100-layers.json")
SWEEP_RESULTS = RESULTS.with_name("h100-sweeps.json")
CLIFF_RESULTS = RESULTS.with_name("h100-cliffs.json")
LONG_RESULTS = RESULTS.with_name("h100-long-requests.json")
PAGE = ROOT / "docs" / "performance.md"
BEGIN, END = "<!-- begin: python -m benchmarks.report -->\n", "<!-- end -->\n"

_LARGE_US = 20
_PEERS = {
    "vllm": "vLLM",
    "fa3": "FlashAttention-3",
    "cudnn": "cuDNN",
    "jla": "jax-linear-attention",
    "flashkda": "FlashKDA",
    "fla": "flash-linear-attention",
    "flashmla": "FlashMLA",
    "vllm-steps": "vLLM's steps",
    "vllm-triton": "vLLM's Triton kernel",
}


def fastest_peer(results: dict[str, Any], row: dict[str, Any]) -> tuple[str, float] | None:
    """The name and time of a row's fastest peer, timed or quoted, if it has one."""
    known = [(_PEERS[row["peer"]], row["peer_us"])] if "peer" in row else []
    if "H100" in results["device"] and (quote := QUOTED.get(row["workload"])):
        known.append((quote.peer, quote.us))
    return min(known, key=lambda peer: peer[1], default=None)


def _comparison(results: dict[str, Any], row: dict[str, Any]) -> tuple[str, str, str]:
    if not (peer := fastest_peer(results, row)):
        return "", "", ""
    return peer[0], f"{peer[1]:.1f}", f"**{peer[1] / row['us']:.2f}**"


def _quoted() -> str:
    rows = ((f"`{name}`", x.peer, x.version, f"{x.us:g}", x.work) for name, x in QUOTED.items())
    table = _table(("Workload", "Peer", "Version", "µs", "Its work"), rows)
    return f"\n## Quoted peers\n\n{table}"


def markdown(results: dict[str, Any]) -> str:
    versions, of_peers = (
        ", ".join(f"{name} {version}" for name, version in results[key].items())
        for key in ("versions", "peer_versions")
    )
    peers = f" The peers that `make bench` times ran with {of_peers}." * bool(of_peers)
    shrunk = f" Lengths and heads are divided by {results['shrink']}." * (results["shrink"] > 1)
    speeds = _table(
        (
            "Workload",
            "Backend",
            "µs",
            "Peer",
            "Peer µs",
            "Speed-up",
            "Share of floor",
            "Error",
            "Compile s",
            "Temp MiB",
        ),
        (
            (
                f"`{row['workload']}`",
                row["backend"],
                f"{row['us']:.1f}",
                *_comparison(results, row),
                f"{row['floor_us'] / row['us']:.0%}",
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
        f"{results['device']}; {versions}. Times are {results['timer']}.{shrunk}{peers}\n\n"
        f"{speeds}\n{growth}\n"
        f"Planning 256 requests takes {results['planning_host_us']:.0f} µs on the host. Planning, "
        f"sending and waiting for one plan takes {results['planning_us']:.0f} µs, and "
        f"{results['planning_run_us']:.0f} µs each in a run of 100 that is waited for at its end.\n"
    )


def page(results: dict[str, Any]) -> str:
    before, rest = PAGE.read_text(encoding="utf-8").split(BEGIN)
    layers = _layers(json.loads(LAYER_RESULTS.read_text(encoding="utf-8")))
    tables = markdown(results) + _quoted() + _sweeps() + _long_requests() + _cliffs() + layers
    return before + BEGIN + tables + END + rest.split(END)[1]


def _families(path: Path) -> dict[str, dict[str, Any]]:
    families: dict[str, dict[str, Any]] = {}
    text = path.read_text(encoding="utf-8") if path.exists() else "{}"
    for name, row in json.loads(text).items():
        family, case = name.split("/")
        families.setdefault(family, {})[case] = row
    return families


def _timed_sweeps() -> dict[str, dict[str, Any]]:
    """The cases that have a time for the backend that `auto` takes, which a new rule may change."""
    families = {
        family: {name: row for name, row in rows.items() if row["auto"] in row["us"]}
        for family, rows in _families(SWEEP_RESULTS).items()
    }
    return {family: rows for family, rows in families.items() if rows}


def _sweeps() -> str:
    def summary(family: str, rows: dict[str, Any]) -> tuple[str, ...]:
        times = {name: row["us"][row["auto"]] for name, row in rows.items()}
        shares = {name: row["floor_us"] / times[name] for name, row in rows.items()}
        large = {name: x for name, x in shares.items() if rows[name]["floor_us"] >= _LARGE_US}
        worst = min(large, key=large.__getitem__, default=None)
        return (
            family,
            str(len(rows)),
            f"{max(times[name] / min(row['us'].values()) for name, row in rows.items()):.2f}",
            f"{min(row['us']['xla'] / times[name] for name, row in rows.items()):.1f}",
            f"{statistics.median(large.values()):.0%}" if worst else "",
            f"{large[worst]:.0%}: {worst}" if worst else "",
        )

    if not (families := _timed_sweeps()):
        return "\n## Sweeps\n\nNone is recorded.\n"
    header = "Family", "Cases", "`auto` ÷ best, at most", "`xla` ÷ `auto`, at least"
    table = _table(
        (*header, "Median share of floor", "Least share"),
        (summary(*family) for family in families.items()),
    )
    return (
        f"\n## Sweeps\n\n![Each case's time against its floor](sweeps.png)\n\n{table}\n"
        f"The shares are of cases whose floor is {_LARGE_US} µs or more.\n"
    )


def long_request_ratio(row: dict[str, float]) -> float:
    """The time of a case's slowest batch, over that of its last, which has the most requests."""
    *few, many = row.values()
    return max(few) / many


def _long_requests() -> str:
    def summary(model: str, rows: dict[str, Any]) -> tuple[str, ...]:
        ratios = {name: long_request_ratio(row) for name, row in rows.items()}
        worst = max(ratios, key=ratios.__getitem__)
        decays = (row["alone, slow decay"] / row["alone, fast decay"] for row in rows.values())
        return (
            model,
            f"{statistics.median(ratios.values()):.2f}",
            f"{ratios[worst]:.2f}: {worst}",
            f"{max(max(x, 1 / x) for x in decays) - 1:.0%}",
        )

    title = "\n## Long requests\n\n"
    if not (models := _families(LONG_RESULTS)):
        return f"{title}No sweep is recorded.\n"
    header = "Model", "Median", "Worst", "Slow and fast decay differ by at most"
    table = _table(header, (summary(*model) for model in models.items()))
    return f"{title}Each ratio is the slowest time of 1, 3 or 8 requests ÷ that of 64.\n\n{table}"


def _cliffs() -> str:
    def summary(kind: str, rows: dict[str, Any]) -> tuple[str, ...]:
        ratios = {name: row["us"] / row["peer_us"] for name, row in rows.items()}
        worst = max(ratios, key=ratios.__getitem__)
        return (
            kind,
            str(len(rows)),
            str(sum(ratio > MAX_RATIO for ratio in ratios.values())),
            f"{statistics.median(ratios.values()):.2f}",
            f"{ratios[worst]:.2f}: `{worst}`",
        )

    title = "\n## Attention beside FlashAttention-3\n\n"
    timed = {
        kind: {name: row for name, row in rows.items() if {"us", "peer_us"} <= row.keys()}
        for kind, rows in _families(CLIFF_RESULTS).items()
    }
    if not (every := [row for rows in timed.values() for row in rows.values()]):
        return f"{title}No sweep is recorded.\n"
    large = {
        kind: {name: row for name, row in rows.items() if row["us"] > LARGE_US}
        for kind, rows in timed.items()
    }
    table = _table(
        ("Batches", f"Cases over {LARGE_US} µs", f"Over {MAX_RATIO}", "Median", "Worst"),
        (summary(kind, rows) for kind, rows in large.items() if rows),
    )
    return (
        f"{title}Each figure is our time ÷ FlashAttention-3's.\n\n{table}\n"
        f"Over all {len(every)} cases, the error is at most {max(x['error'] for x in every):.0e}, "
        f"and temporary memory {max(x['temp_bytes'] for x in every) / 2**20:.1f} MiB.\n"
    )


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
    from benchmarks import plots

    results = json.loads(RESULTS.read_text(encoding="utf-8"))
    PAGE.write_text(page(results), encoding="utf-8")
    compared = ((row, fastest_peer(results, row)) for row in results["rows"])
    speedups = {row["workload"]: (peer[0], peer[1] / row["us"]) for row, peer in compared if peer}
    plots.speedups(speedups, results["device"], PAGE.with_name("speedups.png"))
    if families := _timed_sweeps():
        plots.sweeps(families, PAGE.with_name("sweeps.png"))


if __name__ == "__main__":
    main()
