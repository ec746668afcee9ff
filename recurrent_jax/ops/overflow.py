"""Marks with NaN the outputs of requests that `Plan.advance` has stopped.

Backends treat such a request as null, and give it zeros, which would pass for a result.
"""

import jax.numpy as jnp
from jax import Array

from recurrent_jax.plans.plan import Plan


def overflowed_rows(plan: Plan) -> Array | None:
    """Whether each packed row's request has overflowed; None without a slot table."""
    if not plan.capacity.block_size:
        return None
    owners = plan.owners
    return (owners >= 0) & plan.overflowed[owners]


def with_nan(out: Array, rows: Array | None, axis: int = 0) -> Array:
    """Puts NaN in the flagged `rows` of `out`, whose tokens lie along `axis`."""
    if rows is None:
        return out
    others = [i for i in range(out.ndim) if i != axis]
    return jnp.where(jnp.expand_dims(rows, others), jnp.nan, out)
