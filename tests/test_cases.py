import json
from pathlib import Path

import numpy as np
import pytest

from tests.replay import replay
from tests.support import BACKENDS, distance, same_bits

CASES = Path(__file__).with_name("cases")
MOSAIC_CASES = [
    "attention-gqa",
    "attention-window",
    "kda-bounded-prefill",
    "mla-decode",
    "mla-decode-fp8",
    "mla-mixed",
    "mla-mixed-fp8",
    "rel-attention-global",
    "rel-attention-local",
    "sparse-mla",
]


def check(path, backend):
    with np.load(path) as file:
        meta = json.loads(str(file["meta"]))
        inputs = {name: file[f"in.{name}"].astype(dtype) for name, dtype in meta["dtypes"].items()}
        expected = {name: file[f"out.{name}"] for name in meta["tolerance"]}
    outputs = replay(meta["op"], inputs, meta["params"], backend)
    assert outputs.keys() == expected.keys()
    for name, wanted in expected.items():
        assert distance(outputs[name], wanted) <= meta["tolerance"][name], name
        if name in inputs:
            for old, new, got in zip(inputs[name], wanted, np.asarray(outputs[name]), strict=True):
                if np.array_equal(old.astype(np.float32), new, equal_nan=True):
                    assert same_bits(old, got), name


@pytest.mark.parametrize("path", sorted(CASES.glob("*.npz")), ids=lambda path: path.stem)
@pytest.mark.parametrize("backend", BACKENDS)
def test_case(path, backend):
    check(path, backend)


@pytest.mark.mosaic
@pytest.mark.gpu
@pytest.mark.parametrize("name", MOSAIC_CASES)
def test_case_on_mosaic(name):
    check(CASES / f"{name}.npz", "mosaic")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["state-passing", "checkpoint-export", "qkvr-small", "qkvr-large"])
def test_case_on_triton(name):
    check(CASES / f"{name}.npz", "triton")
