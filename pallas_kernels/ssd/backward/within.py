"""The cotangent of x, and all that passes between the tokens of one chunk.

With L[s, t] = exp(aₜ − aₛ) for s ≤ t:

    dxₛ      = Δₛ·(exp(a_last − aₛ)·dS Bₛ + Σₜ L[s, t]·(Bₛ·Cₜ)·dyₜ) + D ⊙ dyₛ
    d(Bₛ·Cₜ) = Σ_heads L[s, t]·Δₛ·(xₛ·dyₜ)

A program takes one chunk through all the heads of a group, so that sum stays in its registers.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide, iota, tile_size
from pallas_kernels.common.maths import dot, exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.ssd.backward.tiling import ChunkTiling, StepSizes, Within
from pallas_kernels.ssd.inputs import Head, SSDInputs
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows, load, span, store, sum_over


def vjp(
    tiling: ChunkTiling,
    inputs: SSDInputs,
    dy: Array,
    batch: Batch,
    steps: StepSizes,
    d_leaving: Array,
) -> tuple[Array, Array, Within]:
    """Returns dx, the cotangent of B·Cᵀ as `[chunks, groups, s, t]`, and the shares for dt's."""
    dtype, groups = inputs.x.dtype, inputs.B.shape[1]

    def kernel(
        program: Array,
        inputs: SSDInputs,
        d_output: Ref,
        batch: Batch,
        steps: StepSizes,
        d_leaving: Ref,
        d_x: Ref,
        d_scores: Ref,
        shares: Within,
    ) -> None:
        chunk, group = divide(program, groups)
        first, end = steps.first[chunk], steps.end[chunk]
        tokens = span(first, tiling.chunk, end)
        step = iota(tiling.chunk)
        ordered = step[:, None] <= step[None, :]  # s ≤ t

        @pl.when(first < end)
        def _() -> None:
            times_b = _products(
                tiling, lambda columns: load(inputs.B, tokens, group, columns), dtype
            )
            scores = times_b(lambda columns: load(inputs.C, tokens, group, columns))
            scores = jnp.where(ordered, scores, 0)
            earlier = jnp.where(ordered, 0.0, 1.0).astype(dtype)

            def add_tile(i: Array, total: Array) -> Array:
                head, part, dims = tiling.tile(group, i)
                a, delta, until = steps.of_head(chunk, head, tiling.steps)
                x, dy = (load(ref, tokens, head, dims) for ref in (inputs.x, d_output))
                skip = Head.load(inputs, head, dims).D

                decay = exp2(jnp.where(ordered, a[None, :] - a[:, None], 0))
                d_products = dot(x, dy.T) * decay * delta[:, None]
                total += d_products
                mixed = (scores * decay).astype(dtype)
                flow = (scores * d_products).astype(dtype)  # dyₜ·(what xₛ adds to yₜ)

                from_state = times_b(lambda columns: load(d_leaving, chunk, head, dims, columns))
                from_state *= until[:, None]
                leaving = jnp.sum(from_state * x, axis=1)
                d_weighted = from_state + dot(mixed, dy)  # The cotangent of Δₛ·xₛ.
                d_delta = jnp.sum(d_weighted * x, axis=1)
                value = d_weighted * delta[:, None]
                store(d_x, tokens, head, dims, value=value if skip is None else value + skip * dy)

                # Row r of the product sums over s < r. Running sums of what each token takes and
                # gives would be cheaper, but their difference cancels in 16 bits.
                crossing = jnp.sum(jnp.where(ordered, dot(earlier, flow), 0), axis=1)
                store(shares.d_delta, chunk, head, part, tiling.steps, value=d_delta)
                store(shares.leaving, chunk, head, part, tiling.steps, value=leaving)
                store(shares.crossing, chunk, head, part, tiling.steps, value=crossing)
                return total

            total = lax.fori_loop(
                jnp.int32(0), jnp.int32(tiling.tiles), add_tile, jnp.zeros_like(scores)
            )
            square = chunk, group, tiling.steps, tiling.steps
            store(d_scores, *square, value=jnp.where(ordered, total, 0))

        def zero_padding(i: Array) -> None:
            head, _, dims = tiling.tile(group, i)
            fill_rows(d_x, batch.tokens, len(d_x), head, dims, worker=chunk, workers=tiling.chunks)

        pl.when(batch.tokens < len(d_x))(lambda: for_each(0, 1, tiling.tiles, zero_padding))

    each = tiling.share(tiling.chunk)
    results = launch(
        kernel,
        name="ssd_within_gradients",
        inputs={
            "inputs": inputs,
            "d_output": dy,
            "batch": batch,
            "steps": steps,
            "d_leaving": d_leaving,
        },
        outputs={
            "d_x": jax.ShapeDtypeStruct(dy.shape, dtype),
            "d_scores": jax.ShapeDtypeStruct(
                (tiling.chunks, groups, tiling.chunk, tiling.chunk), dtype
            ),
            "shares": Within(d_delta=each, leaving=each, crossing=each),
        },
        programs=tiling.chunks * groups,
        warps=4,
        stages=min(tiling.stages, 2),  # With more, an SM would hold one program, not two.
    )
    return results["d_x"], results["d_scores"], results["shares"]


def _products(
    tiling: ChunkTiling, left: Callable[[Axis], Array], dtype: DTypeLike
) -> Callable[[Callable[[Axis], Array]], Array]:
    """Returns right → left·rightᵀ, where each side is a function that loads some columns.

    A 16-bit `left` is loaded once. A float32 one does not fit in registers, and comes in slices.
    """
    if dtype != jnp.float32:
        columns = block(0, tile_size(tiling.state_size, 16), tiling.state_size)
        held = left(columns)
        return lambda right: dot(held, right(columns).T)
    return lambda right: sum_over(
        lambda i: dot(left(tiling.columns(i)), right(tiling.columns(i)).T), tiling.slices
    )
