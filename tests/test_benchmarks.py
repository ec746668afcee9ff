import json
import subprocess
import sys

import jax
import pytest

from benchmarks import floors, long_requests, report, scaling, sweeps, timing, workers
from benchmarks.cliffs import check, limits
from benchmarks.cliffs.__main__ import main as time_cliffs
from benchmarks.cliffs.cases import CASES
from benchmarks.peers.quoted import QUOTED
from benchmarks.progress import Progress
from benchmarks.shapes import Heads, Shape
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
def test_without_peers_it_times_our_calls_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PEERS", str(tmp_path))
    path = tmp_path / "results.json"
    names = ["ssd_decode/b8", "4× capacity/conv"]
    subprocess.run([sys.executable, "-m", "benchmarks", *names, "--output", path], check=True)
    results = json.loads(path.read_text())
    (row,), (pair,) = results["rows"], results["scaling"]
    assert (row["workload"], row.get("peer")) == (names[0], None)
    update = [sys.executable, "-m", "benchmarks", "planning", "--update", "--output", path]
    subprocess.run(update, check=True)
    updated = json.loads(path.read_text())
    assert (updated["rows"], updated["scaling"]) == (results["rows"], results["scaling"])
    assert min(row["us"], row["compile_s"], pair["zeroing_us"]) > 0


def test_a_speed_up_is_against_the_fastest_peer_timed_or_quoted():
    h100, row = {"device": "NVIDIA H100"}, {"workload": "gdn_prefill/8x2k", "peer": "fla"}
    assert report.fastest_peer(h100, row | {"peer_us": 1000}) == ("FlashInfer", 295)
    assert report.fastest_peer(h100, row | {"peer_us": 200}) == ("flash-linear-attention", 200)
    assert report.fastest_peer({"device": "NVIDIA L4"}, {"workload": "gdn_prefill/8x2k"}) is None
    assert QUOTED.keys() <= workloads(Builder()).keys()


@pytest.mark.parametrize(
    ("name", "floor"),
    [
        ("ssd_prefill/ragged", 375),
        ("flash_attention/swa4096-1x16k", 1207),
        ("paged_attention/decode-b32", 353),
        ("paged_attention/verify-b64x4-4k", 355),
        ("paged_attention/chunk-b1x512-64k", 172),
        ("paged_attention/decode-skewed", 88),
        ("paged_attention/fp8-b4x2048-8k", 1207),
        ("latent_attention/b128x1-4k-h128", 189),
        ("mla_prefill/8x2k", 1316),
        ("mla_decode/b128x2", 70),
        ("sparse_mla/b128", 111),
    ],
)
def test_floors(name, floor):
    assert floors.microseconds(workloads(Builder())[name]) == pytest.approx(floor, rel=0.005)


def test_an_unfinished_run_is_kept_until_it_is_resumed_in_the_same_setting(tmp_path):
    path, setting = tmp_path / "results.partial", {"device": "one"}

    def cut_short():
        yield "a", 1
        raise TimeoutError

    with pytest.raises(ValueError, match="no unfinished run"):
        Progress(path, setting, resume=True)
    with pytest.raises(TimeoutError):
        Progress(path, setting, resume=False).add("ours", cut_short())
    with pytest.raises(ValueError, match="pass --resume"):
        Progress(path, setting, resume=False)
    with pytest.raises(ValueError, match=r"one.*another"):
        Progress(path, {"device": "another"}, resume=True)
    progress = Progress(path, setting, resume=True)
    assert (progress["ours"], progress.missing("ours", "ab")) == ({"a": 1}, ["b"])
    progress.finish()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_job_that_fails_loses_no_other_result():
    results = []
    with pytest.raises(RuntimeError, match=r"above: two$"):
        results.extend(workers.each(int, ["1", "two", "3"]))
    assert sorted(results) == [("1", 1), ("3", 3)]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"auto": "xla"}, "auto takes xla, and"),
        ({"us": {"pallas": 106, "mosaic": 100, "xla": 200}}, "auto takes pallas, and"),
        ({"us": {"pallas": 101, "xla": 100}}, "auto takes pallas, and"),
        ({"auto": "triton"}, "auto takes triton, which was not timed"),
        ({"error": 0.03}, "a kernel is 0.03 from the last backend"),
        ({"error": float("nan")}, "a kernel is nan from the last backend"),
    ],
)
def test_a_sweep_names_its_faults(change, fault):
    row = {"auto": "pallas", "error": 0.01, "us": {"pallas": 104, "mosaic": 100, "xla": 200}}
    found = sweeps.faults({"case": row | change})
    assert [x.startswith(f"case: {fault}") for x in found] == [True] * bool(fault)


def test_a_pair_is_held_to_its_limit_if_it_has_one():
    row = {"base_us": 100, "grown_us": 103}
    rows = [
        row | {"name": "a"},
        row | {"name": "b", "limit": 1.02},
        row | {"name": "c", "limit": 2},
    ]
    assert list(scaling.faults(rows)) == ["b: takes 1.030 times as long, and may take 1.02"]


def test_the_sweeps_table(tmp_path, monkeypatch):
    rows = {
        "a/large": {"auto": "pallas", "floor_us": 50, "us": {"pallas": 100, "xla": 300}},
        "b/small": {"auto": "pallas", "floor_us": 1, "us": {"pallas": 4, "xla": 2}},
    }
    monkeypatch.setattr(report, "SWEEP_RESULTS", tmp_path / "sweeps.json")
    untimed = {"auto": "mosaic", "floor_us": 30, "error": 0, "us": {"pallas": 40, "xla": 90}}
    report.SWEEP_RESULTS.write_text(json.dumps(rows | {"new rule/untimed": untimed}))
    table = "| a | 1 | 1.00 | 3.0 | 50% | 50%: large |\n| b | 1 | 2.00 | 0.5 |  |  |\n"
    assert table in report._sweeps()


@pytest.mark.slow
@pytest.mark.usefixtures("as_if_triton")
def test_a_sweep_times_each_backend_and_records_the_choice(tmp_path, monkeypatch):
    path = tmp_path / "sweeps.json"
    monkeypatch.setattr(sweeps, "_MARGIN", float("inf"))  # The interpreter's times mean nothing.
    sweeps.main(["gdn/b8", "--output", str(path)])
    (row,) = json.loads(path.read_text()).values()
    assert min(row["us"]["pallas"], row["us"]["xla"]) > 0
    path.write_text(json.dumps({"gdn/b8": row | {"us": {"pallas": 2, "xla": 1}}}))
    sweeps.main(["gdn/b8", "--resume", "--output", str(path)])
    with pytest.raises(SystemExit, match="gdn/b8: auto takes pallas"):
        sweeps.main(["--choices", "--output", str(path)])
    assert json.loads(path.read_text())["gdn/b8"]["auto"] == "pallas"
    assert row["error"] < 1e-2


_CLIFF = {"us": 114, "peer_us": 100, "error": 0.01, "temp_bytes": 2**26}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"us": 30, "peer_us": 10}, None),
        ({"us": 116}, "takes 116 µs, 1.16 times"),
        ({"error": float("nan")}, "is nan from the formula"),
        ({"temp_bytes": 65 * 2**20}, "takes 65.0 MiB"),
    ],
)
def test_the_sweep_beside_the_peer_names_its_faults(change, fault):
    found = limits.faults({"case": _CLIFF | change})
    assert [x.startswith(f"case: {fault}") for x in found] == [True] * bool(fault)


def test_the_table_beside_the_peer_counts_large_cases_that_both_sides_ran(tmp_path, monkeypatch):
    rows = {
        "a/level": _CLIFF | {"us": 100},
        "a/slow": _CLIFF | {"us": 200},
        "a/small": _CLIFF | {"us": 9, "peer_us": 1},
        "b/untimed": {"peer_us": 50},
    }
    monkeypatch.setattr(report, "CLIFF_RESULTS", tmp_path / "cliffs.json")
    report.CLIFF_RESULTS.write_text(json.dumps(rows))
    assert "| a | 2 | 1 | 1.50 | 2.00: `slow` |\n\nOver all 3 cases" in report._cliffs()


@pytest.mark.slow
def test_the_sweeps_check_sees_a_wrong_window():
    shape = Shape([3, 1], [40, 90], Heads(4, 2, 16), window=33)
    call = Builder().shaped(shape)
    state, arrays = call.draw()
    (out,) = call.compile("xla")(state, arrays)[1]
    assert jax.jit(lambda *x: check.error(call, shape, *x))(arrays, out) < 1e-2
    wider = Builder().shaped(shape._replace(window=34))
    assert jax.jit(lambda *x: check.error(wider, shape, *x))(arrays, out) > 2e-2


@pytest.mark.slow
def test_the_sweep_beside_the_peer_can_keep_its_times(tmp_path, monkeypatch):
    name, path = next(x for x in CASES if x.startswith("latent/b1x1")), tmp_path / "new.json"
    monkeypatch.setattr(report, "CLIFF_RESULTS", tmp_path / "recorded.json")
    report.CLIFF_RESULTS.write_text(json.dumps({name: {"peer_us": 1e9}}))
    time_cliffs([name, "--keep-peers", "--output", str(path)])
    (row,) = json.loads(path.read_text()).values()
    assert 0 < row["us"] < row["peer_us"] == 1e9


def test_the_long_requests_sweep_names_a_case_past_its_limit(tmp_path, monkeypatch):
    alone = {"alone, slow decay": 30, "alone, fast decay": 33}
    rows = {"a/even": alone | {"1": 34, "64": 10}, "a/cliff": alone | {"1": 36, "64": 10}}
    (fault,) = long_requests.faults(rows)
    assert fault.startswith("a/cliff: a few requests take 3.60 times")
    monkeypatch.setattr(report, "LONG_RESULTS", tmp_path / "long.json")
    report.LONG_RESULTS.write_text(json.dumps(rows))
    assert "| a | 3.50 | 3.60: cliff | 10% |" in report._long_requests()


@pytest.mark.slow
def test_the_long_requests_sweep_times_every_count(tmp_path):
    long_requests.main(["Qwen3.5-35B/1k, 1:8", "--output", str(path := tmp_path / "long.json")])
    (row,) = json.loads(path.read_text()).values()
    assert list(row)[2:] == ["1", "3", "8", "64"]
    assert min(row.values()) > 0
