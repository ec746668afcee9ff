"""bfloat16 products at sizes whose transposes JAX 0.12.1 cannot compile without AVX-512."""

import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj

rng = np.random.default_rng(0)
for tokens in (5, 6):
    shapes = (tokens, 4, 48), (32, 4, 64), (2, 8, 48)
    q, up, cache = (jnp.asarray(rng.normal(size=shape) / 3, jnp.bfloat16) for shape in shapes)
    capacity = rj.Capacity(tokens=tokens, requests=1, pages=2, page_size=8, pages_per_request=2)
    plan = rj.plan_batch(lengths=[tokens], computed=[7], page_table=[[1, 0]], capacity=capacity)
    got, expected = (
        np.float32(rj.mla_decode(q, up, cache, plan, rope_dim=16, backend=backend))
        for backend in ("xla", "reference")
    )
    assert np.linalg.norm(got - expected) < 1e-2 * np.linalg.norm(expected)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is an x86 instruction set")
def test_mla_decode_runs_without_avx512():
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_cpu_max_isa=AVX2"}
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
