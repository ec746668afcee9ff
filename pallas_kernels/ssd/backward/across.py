"""The cotangents of B and C, and all that passes through the states at a chunk's edges.

    dBₛ = Σ_heads Δₛ·exp(a_last − aₛ)·dSᵀxₛ + Σₜ d(Bₛ·Cₜ)·Cₜ
    dCₜ = Σ_heads exp(aₜ)·S₀ᵀdyₜ + Σₛ d(Bₛ·Cₜ)·Bₛ

A program takes one chunk, and a slice of the state's columns, through all the heads of a group.
So both sums stay in its registers.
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
from pallas_kernels.tiles import divide, load, load_f32, span, store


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
    by_dim = inputs.D is not None and inputs.D.ndim == 2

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
        item, piece = divide(program, layout.slices)
        chunk, group = divide(item, groups)
        first, end = steps.first[chunk], steps.end[chunk]
        tokens, columns = span(first, layout.chunk, end), layout.columns(piece)
        rows = span(0, layout.height, layout.height)

        @pl.when(first < end)
        def _() -> None:
            c = load(inputs.C, tokens, group, columns)

            def add_tile(i: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
                head, part, dims = layout.tile(group, i)
                a, delta, until = steps.of_head(chunk, head, layout.steps)
                x, dy = (load_f32(ref, tokens, head, dims) for ref in (inputs.x, d_output))
                state, d_state = (load(ref, chunk, head, dims, columns) for ref in boundaries)
                if d_D is not None:
                    at = (dims,) if by_dim else (part, layout.steps)
                    skipped = jnp.sum(x * dy, axis=0 if by_dim else 1)
                    store(d_D, chunk, head, *at, value=skipped, where=piece == 0)

                place = chunk, head, part * layout.slices + piece
                dy *= exp2(a)[:, None]
                recalled = jnp.sum(dot(c, state.T) * dy, axis=1)
                store(shares.recalled, *place, layout.steps, value=recalled)
                # This product's diagonal is ⟨dS, S₀⟩ by rows, with neither moved into registers.
                diagonal = jnp.where(rows.index[:, None] == rows.index, dot(state, d_state.T), 0)
                store(shares.carried, *place, rows, value=jnp.sum(diagonal, axis=1))

                d_b = totals[0] + dot((x * (until * delta)[:, None]).astype(dtype), d_state)
                return d_b, totals[1] + dot(dy.astype(dtype), state)

            zeros = jnp.zeros(c.shape, jnp.float32)
            d_b, d_c = lax.fori_loop(
                jnp.int32(0), jnp.int32(layout.tiles), add_tile, (zeros, zeros)
            )
            pairs = load(d_scores, chunk, group, layout.steps, layout.steps)
            b = load(inputs.B, tokens, group, columns)
            store(d_B, tokens, group, columns, value=d_b + dot(pairs, c))
            store(d_C, tokens, group, columns, value=d_c + dot(pairs.T, b))

        for ref in (d_B, d_C):
            fill_rows(ref, batch.tokens, len(ref), group, columns, lane=chunk, lanes=layout.chunks)

    keys, of_skip = jax.ShapeDtypeStruct(inputs.B.shape, dtype), None
    if inputs.D is not None:
        each_dim = jax.ShapeDtypeStruct((layout.chunks, *inputs.D.shape), jnp.float32)
        of_skip = each_dim if by_dim else layout.share(layout.chunk)
    shares = Across(*(layout.share(size, layout.slices) for size in (layout.chunk, layout.height)))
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
        outputs={"gradients": (keys, keys, of_skip), "shares": shares},
        programs=layout.chunks * groups * layout.slices,
        warps=4,
        stages=layout.stages,
    )
    return results["gradients"], results["shares"]
