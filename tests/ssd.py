"""Inputs for SSD, and the check of its pool ops."""

import numpy as np

from tests import oracles
from tests.support import F32, check_pool_op, jitted, normal


def operands(rng, *rows, heads=4, dim=16, groups=2, state=16, dtype=F32):
    """Per-token arrays, and per-head parameters. Some heads forget slowly."""
    tokens = {
        "x": normal(rng, *rows, heads, dim, dtype=dtype),
        "dt": normal(rng, *rows, heads, dtype=dtype),
        "B": normal(rng, *rows, groups, state, dtype=dtype),
        "C": normal(rng, *rows, groups, state, dtype=dtype),
        "z": normal(rng, *rows, heads, dim, dtype=dtype),
    }
    rates = -np.geomspace(0.003, 4, heads).astype(F32)
    return tokens, {"A": rates, "D": normal(rng, heads), "dt_bias": normal(rng, heads) - 2}


def check(op, backend, requests, tokens, params, pool, **options):
    call = jitted(op, backend=backend, **options)
    check_pool_op(
        lambda tokens, pool, plan: call(**tokens, **params, pool=pool, plan=plan),
        lambda tokens, state: oracles.ssd(**tokens, **params, state=state, **options),
        requests,
        tokens,
        pool,
        min(tokens["x"].dtype, pool.dtype, key=lambda t: t.itemsize),
    )
