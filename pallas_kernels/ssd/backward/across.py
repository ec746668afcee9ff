"""The cotangents of B and C, and all that passes through the states at a chunk's edges.

    dBₛ = Σ_heads Δₛ·exp(a_last − aₛ)·dSᵀxₛ + Σₜ d(Bₛ·Cₜ)·Cₜ
    dCₜ = Σ_heads exp(aₜ)·S₀ᵀdyₜ + Σₛ d(Bₛ·Cₜ)·Bₛ

A program takes one chunk through all the heads of a group, so both sums stay in its registers.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch import Batch
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import dot, exp2
from pallas_kernels.schedule import fill_rows
from pallas_kernels.ssd.backward.layout import Across, Boundaries, Layout, Steps
from pallas_kernels.ssd.inputs import Inputs
from pallas_kernels.tiles import divide, iota, load, span, store


def pull(
    layout: Layout,
    inputs: Inputs,
    cotangents: tuple[Array, Array],
    batch: Batch,
    steps: Steps,
    boundaries: Boundaries,
) -> tuple[tuple[Array, Array, Array | None], Across]:
    """From the cotangents of y and B·Cᵀ: those of B and C, and each tile's shares of D's."""
    dtype, groups = inputs.x.dtype, inputs.B.shape[1]

    def kernel(
        program: Array,
        inputs: Inputs,
        cotangents: tuple[Ref, Ref],
        batch: Batch,
        steps: Steps,
        boundaries: Boundaries,
        gradients: tuple[Ref, Ref, Ref],
        shares: Across,
    ) -> None:
        (d_output, d_scores), (d_B, d_C, d_D) = cotangents, gradients
        chunk, group = divide(program, groups)
        first, end = steps.first[chunk], steps.end[chunk]
        tokens, columns, row = span(first, layout.chunk, end), layout.columns, iota(layout.height)

        @pl.when(first < end)
        def _() -> None:
            c = load(inputs.C, tokens, group, columns)

            def add_tile(i: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
                head, part, dims = layout.tile(group, i)
                place = chunk, head, part
                a, delta, until = steps.of_head(chunk, head, layout.steps)
                x, dy = (
                    load(ref, tokens, head, dims).astype(jnp.float32)
                    for ref in (inputs.x, d_output)
                )
                state, d_state = (load(ref, chunk, head, dims, columns) for ref in boundaries)
                if d_D is not None and inputs.D.ndim == 2:
                    store(d_D, chunk, head, dims, value=jnp.sum(x * dy, axis=0))
                elif d_D is not None:
                    store(d_D, *place, layout.steps, value=jnp.sum(x * dy, axis=1))
                dy *= exp2(a)[:, None]
                store(
                    shares.recalled,
                    *place,
                    layout.steps,
                    value=jnp.sum(dot(c, state.T) * dy, axis=1),
                )
                # The tensor cores take the trace of this product faster than the others could sum.
                diagonal = jnp.where(row[:, None] == row[None, :], dot(state, d_state.T), 0)
                store(
                    shares.carried,
                    *place,
                    span(0, layout.height, layout.height),
                    value=jnp.sum(diagonal, axis=1),
                )
                d_b = totals[0] + dot((x * (until * delta)[:, None]).astype(dtype), d_state)
                return d_b, totals[1] + dot(dy.astype(dtype), state)

            zeros = jnp.zeros(c.shape, jnp.float32)
            d_b, d_c = lax.fori_loop(
                jnp.int32(0), jnp.int32(layout.tiles), add_tile, (zeros, zeros)
            )
            pairs = load(d_scores, chunk, group, layout.steps, layout.steps)
            store(d_B, tokens, group, columns, value=d_b + dot(pairs, c))
            store(
                d_C,
                tokens,
                group,
                columns,
                value=d_c + dot(pairs.T, load(inputs.B, tokens, group, columns)),
            )

        for ref in (d_B, d_C):
            fill_rows(ref, batch.tokens, len(ref), group, columns, lane=chunk, lanes=layout.chunks)

    keys, of_skip = jax.ShapeDtypeStruct(inputs.B.shape, dtype), None
    if inputs.D is not None:
        by_dim = jax.ShapeDtypeStruct((layout.chunks, *inputs.D.shape), jnp.float32)
        of_skip = by_dim if inputs.D.ndim == 2 else layout.share(layout.chunk)
    results = launch(
        kernel,
        name="ssd_across_gradients",
        inputs={
            "inputs": inputs,
            "cotangents": cotangents,
            "batch": batch,
            "steps": steps,
            "boundaries": boundaries,
        },
        outputs={
            "gradients": (keys, keys, of_skip),
            "shares": Across(layout.share(layout.chunk), layout.share(layout.height)),
        },
        programs=layout.chunks * groups,
        warps=4,
        stages=layout.stages,
    )
    return results["gradients"], results["shares"]
