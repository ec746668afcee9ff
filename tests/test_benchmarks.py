import json
import subprocess
import sys

import pytest

from benchmarks import timing


def test_busy_time_is_the_union_of_spans_between_the_markers():
    spans = [
        (0, 9, "flush"),
        (10, 20, "spin_kernel"),
        (25, 30, "a"),
        (28, 33, "overlaps a"),
        (29, 31, "inside"),
        (40, 42, "b"),
        (50, 51, "bitwise_not"),
        (60, 70, "flush"),
        (70, 80, "spin_kernel"),
        (81, 84, "a"),
    ]
    assert timing._busy_times(spans) == [10, 3]


@pytest.mark.slow
def test_without_peers_it_compares_with_xla(tmp_path, monkeypatch):
    pytest.importorskip("tqdm")
    monkeypatch.setenv("PEERS", str(tmp_path))
    path = tmp_path / "results.json"
    names = ["ssd_decode/b8", "4× capacity/conv"]
    subprocess.run([sys.executable, "-m", "benchmarks", *names, "--output", path], check=True)
    results = json.loads(path.read_text())
    (row,), (pair,) = results["rows"], results["scaling"]
    assert (row["workload"], row["peer"]) == (names[0], "xla")
    update = [sys.executable, "-m", "benchmarks", "planning", "--update", "--output", path]
    subprocess.run(update, check=True)
    updated = json.loads(path.read_text())
    assert (updated["rows"], updated["scaling"]) == (results["rows"], results["scaling"])
    assert min(row["us"], row["peer_us"], row["compile_s"], pair["zeroing_us"]) > 0
