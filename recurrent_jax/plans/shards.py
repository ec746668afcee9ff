"""Joins the plans of several devices into one argument of `jax.shard_map`."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from recurrent_jax.plans.mla_chunks import MLAChunkPlan
from recurrent_jax.plans.plan import Plan

_Plan = TypeVar("_Plan", Plan, MLAChunkPlan)


def join_plans(plans: Sequence[_Plan]) -> _Plan:
    """Lays plans end to end, so that the spec `P(axis)` gives device i of that axis `plans[i]`.

    Args:
        plans: One for each device of the axis, of one capacity; from `plan_batch`, or from
            `plan_mla_chunks`. Each numbers its own shard's rows, slots and pages from 0.

    Returns:
        A plan of the same type, which ops accept only once `jax.shard_map` has split it.
    """
    if not isinstance(plans, Sequence):
        raise TypeError(f"plans must be a list or tuple, got {type(plans).__name__}")
    if not plans:
        raise ValueError("plans must not be empty")
    for i, plan in enumerate(plans):
        if not isinstance(plan, Plan | MLAChunkPlan):
            raise TypeError(
                f"plans[{i}] must be a Plan or an MLAChunkPlan, got {type(plan).__name__}"
            )
        if jax.tree.structure(plan) != jax.tree.structure(plans[0]):  # type: ignore[operator]
            raise ValueError(f"plans[{i}] is {plan}, but plans[0] is {plans[0]}")
    on_host = all(isinstance(table, np.ndarray) for table in jax.tree.leaves(list(plans)))
    joined: _Plan = jax.tree.map(lambda *x: (np if on_host else jnp).concatenate(x), *plans)
    return joined
