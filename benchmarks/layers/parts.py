"""A step's kernels and projections, each on operands of its own, with nothing between them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from benchmarks.layers.programs import Program


def alone(program: Program) -> Program:
    """It is cut from the step's own jaxpr, so it cannot drift from the layer."""
    traced: Any = jax.make_jaxpr(program.function)(program.caches, program.arrays, program.plan)
    jaxpr, (leaves, cache_tree) = traced.jaxpr, jax.tree.flatten(program.caches)
    pools = _pools(jaxpr, len(leaves))
    places = _activations(jaxpr, pools)
    avals = (jaxpr.eqns[i].invars[j].aval for i, j in places)
    operands = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]

    def run(caches: Any, operands: list[jax.Array], plan: Any) -> tuple[Any, Any]:
        # What is computed from these zeros is not used, so it is dropped.
        inputs = jax.tree.leaves((caches, jax.tree.map(jnp.zeros_like, program.arrays), plan))
        values = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*traced.consts, *inputs), strict=True)
        )
        given, outputs = dict(zip(places, operands, strict=True)), []
        for i, eqn in enumerate(jaxpr.eqns):
            arguments = [
                given.get((i, j), var.val if isinstance(var, Literal) else values[var])
                for j, var in enumerate(eqn.invars)
            ]
            results = jax.tree.leaves(eqn.primitive.bind(*arguments, **eqn.params))
            values.update(zip(eqn.outvars, results, strict=True))
            if _is_part(eqn):
                outputs += [values[var] for var in eqn.outvars if var not in pools]
        caches = [values[var] for var in jaxpr.outvars[: len(leaves)]]
        return jax.tree.unflatten(cache_tree, caches), outputs

    return dataclasses.replace(program, function=run, arrays=operands)


def _is_part(eqn: Any) -> bool:
    is_op = str(eqn.params.get("name")).startswith("recurrent_jax.")
    return is_op or eqn.primitive.name == "dot_general"


def _pools(jaxpr: Any, count: int) -> set[Any]:
    """The variables that hold the caches, as reshapes and ops pass them on."""
    pools = set(jaxpr.invars[:count])
    for eqn in jaxpr.eqns:
        taken = [var.aval for var in eqn.invars if not isinstance(var, Literal) and var in pools]
        reshapes = taken and eqn.primitive.name == "reshape"
        pools.update(var for var in eqn.outvars if reshapes or var.aval in taken)
    return pools


def _activations(jaxpr: Any, pools: set[Any]) -> list[tuple[int, int]]:
    """The equation and the place of each float operand of a part, other than a cache."""
    return [
        (i, j)
        for i, eqn in enumerate(jaxpr.eqns)
        for j, var in enumerate(eqn.invars)
        if _is_part(eqn) and not isinstance(var, Literal) and var not in pools
        if jnp.issubdtype(var.aval.dtype, jnp.floating)
    ]
