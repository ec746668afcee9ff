import json
import subprocess
import sys

import pytest

from benchmarks import floors, sweeps, timing
from benchmarks.workloads import Builder, workloads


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


@pytest.mark.parametrize(
    ("name", "floor"),
    [
        ("ssd_prefill/ragged", 375),
        ("flash_attention/swa4096-1x16k", 1207),
        ("paged_attention/decode-b32", 353),
        ("mla_prefill/8x2k", 1316),
        ("mla_decode/b128x2", 70),
        ("sparse_mla/b128", 111),
    ],
)
def test_floors(name, floor):
    assert floors.microseconds(workloads(Builder())[name]) == pytest.approx(floor, rel=0.005)


@pytest.mark.slow
def test_a_sweep_times_each_backend_and_records_the_choice(tmp_path):
    path = tmp_path / "sweeps.json"
    sweeps.main(["gdn/b8", "--output", str(path)])
    sweeps.main(["--choices", "--output", str(path)])
    (row,) = json.loads(path.read_text()).values()
    assert row["auto"] == "pallas"
    assert min(row["us"]["pallas"], row["us"]["xla"]) > 0
    assert row["error"] < 1e-2
