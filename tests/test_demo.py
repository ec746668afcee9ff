import functools
import subprocess
import sys

import pytest

import recurrent_jax as rj
from recurrent_jax.demo import run
from tests.support import ON_GPU


@pytest.mark.slow
def test_reports_every_op_and_succeeds():
    command = [sys.executable, "-m", "recurrent_jax"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = [line.split() for line in output.splitlines()]
    backends = {row[0]: row[1] for row in rows if len(row) > 1}
    for op in (
        "conv_prefill",
        "ssd_prefill",
        "ssd_decode",
        "gated_rms_norm",
        "paged_attention",
        "delta_rule_prefill",
        "delta_rule_verify",
        "recoverssm_commit",
        "mla_prefill",
        "mla_decode",
        "sparse_mla",
        "qkvr_prep",
        "relative_attention",
    ):
        assert backends[op] in (("pallas", "mosaic") if ON_GPU else ("xla",))
    assert "Device:" in output
    assert "tokens per second" in output


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_fails_on_a_wrong_result(monkeypatch, capsys, factor):
    right = rj.gated_rms_norm

    @functools.wraps(right)
    def wrong(*arrays, backend="auto", **options):
        return right(*arrays, backend=backend, **options) * (
            1 if backend == "reference" else factor
        )

    monkeypatch.setattr(rj, "gated_rms_norm", wrong)
    monkeypatch.setattr(run.arrays, "FULL", run.arrays.SMALL)
    for family in ("_attention", "_mla", "_inkling"):
        monkeypatch.setattr(run.Step, family, lambda *_: None)
    prefill = run._phases(run.arrays.SMALL)[:1]
    monkeypatch.setattr(run, "_phases", lambda _: prefill)
    assert run.main() == 1
    flagged = {line.split()[0] for line in capsys.readouterr().out.splitlines() if "WRONG" in line}
    assert "gated_rms_norm" in flagged
    assert "ssd_prefill" not in flagged
