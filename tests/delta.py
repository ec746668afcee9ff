"""Inputs for the delta rule, and the check of its pool ops."""

import numpy as np

from tests import oracles
from tests.support import F32, check_pool_op, jitted, normal

GATES = {"kda": {}, "bounded": {"lower_bound": -5.0}, "gdn": {}}
ACTIVATED = {"scale": 1, "normalize_qk": False, "activate_gate": False, "activate_beta": False}


def operands(rng, gate, *rows, key_heads=2, heads=4, key_dim=32, value_dim=16, dtype=F32):
    """Per-token arrays, and parameters. Gates range from very slow to very fast."""
    shape = (heads,) if gate == "gdn" else (heads, key_dim)
    tokens = {
        "v": normal(rng, *rows, heads, value_dim, dtype=dtype),
        "q": normal(rng, *rows, key_heads, key_dim, dtype=dtype),
        "k": normal(rng, *rows, key_heads, key_dim, dtype=dtype),
        "gate": normal(rng, *rows, *shape, dtype=dtype),
        "beta": normal(rng, *rows, heads, dtype=dtype),
    }
    bias = np.linspace(-7, 4, np.prod(shape), dtype=F32).reshape(shape[::-1]).T
    return tokens, {"A_log": normal(rng, heads) / 2, "dt_bias": bias}


def check(op, backend, requests, tokens, params, pool, **options):
    call = jitted(op, backend=backend, **options)
    check_pool_op(
        lambda tokens, pool, plan: call(**tokens, **params, pool=pool, plan=plan),
        lambda tokens, state: oracles.delta_rule(**tokens, **params, state=state, **options),
        requests,
        tokens,
        pool,
        min(tokens["v"].dtype, pool.dtype, key=lambda t: t.itemsize),
    )
