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

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide
from pallas_kernels.common.maths import dot, exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.ssd.backward.tiling import Across, Boundaries, ChunkTiling, StepSizes
from pallas_kernels.ssd.inputs import SSDInputs
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import fill_rows, load, load_f32, span, store


def vjp(
    tiling: ChunkTiling,
    inputs: SSDInputs,
    cotangents: tuple[Array, Array],
    batch: Batch,
    steps: StepSizes,
    boundaries: Boundaries,
) -> tuple[tuple[Array, Array, Array | None], Across]:
    """Returns (dB, dC, each tile's share of dD), and the shares that the cotangent of dt needs.

    `cotangents` are those of y and of B·Cᵀ.
    """
    dtype, groups = inputs.x.dtype, inputs.B.shape[1]
    by_dim = inputs.D is not None and inputs.D.ndim == 2

    def kernel(
        program: Array,
        inputs: SSDInputs,
        cotangents: tuple[Ref, Ref],
        batch: Batch,
        steps: StepSizes,
        boundaries: Boundaries,
        gradients: tuple[Ref, Ref, Ref],
        shares: Across,
    ) -> None:
        d_output, d_scores = cotangents
        d_B, d_C, d_D = gradients
        item, slice_number = divide(program, tiling.slices)
        chunk, group = divide(item, groups)
        first, end = steps.first[chunk], steps.end[chunk]
        tokens = span(first, tiling.chunk, end)
        columns = tiling.columns(slice_number)
        rows = span(0, tiling.height, tiling.height)

        @pl.when(first < end)
        def _() -> None:
            c = load(inputs.C, tokens, group, columns)

            def add_tile(i: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
                d_b, d_c = totals
                head, part, dims = tiling.tile(group, i)
                a, delta, until = steps.of_head(chunk, head, tiling.steps)
                x, dy = (load_f32(ref, tokens, head, dims) for ref in (inputs.x, d_output))
                state, d_state = (load(ref, chunk, head, dims, columns) for ref in boundaries)
                if d_D is not None:
                    at = (dims,) if by_dim else (part, tiling.steps)
                    skipped = jnp.sum(x * dy, axis=0 if by_dim else 1)
                    store(d_D, chunk, head, *at, value=skipped, where=slice_number == 0)

                place = chunk, head, part * tiling.slices + slice_number
                dy *= exp2(a)[:, None]
                recalled = jnp.sum(dot(c, state.T) * dy, axis=1)
                store(shares.recalled, *place, tiling.steps, value=recalled)
                # This product's diagonal is ⟨dS, S₀⟩ by rows, with neither moved into registers.
                diagonal = jnp.where(rows.index[:, None] == rows.index, dot(state, d_state.T), 0)
                store(shares.carried, *place, rows, value=jnp.sum(diagonal, axis=1))

                d_b += dot((x * (until * delta)[:, None]).astype(dtype), d_state)
                d_c += dot(dy.astype(dtype), state)
                return d_b, d_c

            zeros = jnp.zeros(c.shape, jnp.float32)
            d_b, d_c = lax.fori_loop(
                jnp.int32(0), jnp.int32(tiling.tiles), add_tile, (zeros, zeros)
            )
            d_products = load(d_scores, chunk, group, tiling.steps, tiling.steps)
            b = load(inputs.B, tokens, group, columns)
            store(d_B, tokens, group, columns, value=d_b + dot(d_products, c))
            store(d_C, tokens, group, columns, value=d_c + dot(d_products.T, b))

        for ref in (d_B, d_C):
            fill_rows(
                ref, batch.tokens, len(ref), group, columns, worker=chunk, workers=tiling.chunks
            )

    like_B = jax.ShapeDtypeStruct(inputs.B.shape, dtype)
    skip_shares = None
    if inputs.D is not None:
        each_dim = jax.ShapeDtypeStruct((tiling.chunks, *inputs.D.shape), jnp.float32)
        skip_shares = each_dim if by_dim else tiling.share(tiling.chunk)
    shares = Across(
        recalled=tiling.share(tiling.chunk, tiling.slices),
        carried=tiling.share(tiling.height, tiling.slices),
    )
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
        outputs={"gradients": (like_B, like_B, skip_shares), "shares": shares},
        programs=tiling.chunks * groups * tiling.slices,
        warps=4,
        stages=tiling.stages,
    )
    return results["gradients"], results["shares"]
