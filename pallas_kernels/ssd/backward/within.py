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

from pallas_kernels.batch import Batch
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import dot, exp2
from pallas_kernels.schedule import fill_rows, for_each, sum_over
from pallas_kernels.ssd.backward.layout import Layout, Steps, Within
from pallas_kernels.ssd.inputs import Head, Inputs
from pallas_kernels.tiles import Axis, block, divide, iota, load, span, store, tile_size


def pull(
    layout: Layout, inputs: Inputs, dy: Array, batch: Batch, steps: Steps, d_leaving: Array
) -> tuple[Array, Array, Within]:
    """The cotangents of x and of B·Cᵀ, which is `[chunks, groups, s, t]`."""
    dtype, groups = inputs.x.dtype, inputs.B.shape[1]

    def kernel(
        program: Array,
        inputs: Inputs,
        d_output: Ref,
        batch: Batch,
        steps: Steps,
        d_leaving: Ref,
        d_x: Ref,
        d_scores: Ref,
        shares: Within,
    ) -> None:
        chunk, group = divide(program, groups)
        first, end = steps.first[chunk], steps.end[chunk]
        tokens, step = span(first, layout.chunk, end), iota(layout.chunk)
        ordered = step[:, None] <= step[None, :]

        @pl.when(first < end)
        def _() -> None:
            times_b = _products(
                layout, lambda columns: load(inputs.B, tokens, group, columns), dtype
            )
            scores = times_b(lambda columns: load(inputs.C, tokens, group, columns))
            scores = jnp.where(ordered, scores, 0)
            earlier = jnp.where(ordered, 0.0, 1.0).astype(dtype)

            def add_tile(i: Array, total: Array) -> Array:
                head, part, dims = layout.tile(group, i)
                a, delta, until = steps.of_head(chunk, head, layout.steps)
                x, dy = (load(ref, tokens, head, dims) for ref in (inputs.x, d_output))
                skip = Head.load(inputs, head, dims).D

                decay = exp2(jnp.where(ordered, a[None, :] - a[:, None], 0))
                pairs = dot(x, dy.T) * decay * delta[:, None]
                total += pairs
                mixed, flow = ((scores * factor).astype(dtype) for factor in (decay, pairs))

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
                for ref, share in zip(shares, (d_delta, leaving, crossing), strict=True):
                    store(ref, chunk, head, part, layout.steps, value=share)
                return total

            total = lax.fori_loop(
                jnp.int32(0), jnp.int32(layout.tiles), add_tile, jnp.zeros_like(scores)
            )
            store(
                d_scores,
                chunk,
                group,
                layout.steps,
                layout.steps,
                value=jnp.where(ordered, total, 0),
            )

        def fill(i: Array) -> None:
            head, _, dims = layout.tile(group, i)
            fill_rows(d_x, batch.tokens, len(d_x), head, dims, lane=chunk, lanes=layout.chunks)

        pl.when(batch.tokens < len(d_x))(lambda: for_each(0, 1, layout.tiles, fill))

    each = layout.share(layout.chunk)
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
                (layout.chunks, groups, layout.chunk, layout.chunk), dtype
            ),
            "shares": Within(each, each, each),
        },
        programs=layout.chunks * groups,
        warps=4,
        stages=min(layout.stages, 2),  # With more, a core would hold one program, not two.
    )
    return results["d_x"], results["d_scores"], results["shares"]


def _products(
    layout: Layout, left: Callable[[Axis], Array], dtype: DTypeLike
) -> Callable[[Callable[[Axis], Array]], Array]:
    """right → left·rightᵀ, where each side is a function that loads some of the state's columns.

    A 16-bit `left` is loaded once. A float32 one does not fit in registers, and comes in slices.
    """
    if dtype != jnp.float32:
        columns = block(0, tile_size(layout.state_size, 16), layout.state_size)
        held = left(columns)
        return lambda right: dot(held, right(columns).T)
    return lambda right: sum_over(
        lambda i: dot(left(layout.columns(i)), right(layout.columns(i)).T), layout.slices
    )
