"""The cotangents of Mamba-2 prefill's operands, from those of its results.

Nothing is kept from the forward pass. While this runs, it holds two states for each chunk.
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch import Batch
from pallas_kernels.ssd.backward import boundaries, chunks, steps
from pallas_kernels.ssd.backward.layout import Layout
from pallas_kernels.ssd.inputs import Inputs, StepSize


def gradients(
    arrays: tuple[Inputs, Array, Batch], _: None, cotangents: tuple[Array, Array], *, rule: StepSize
) -> tuple[Inputs, Array, None]:
    """Request i starts from state i, and ends in it."""
    (inputs, initial, batch), (dy, d_final) = arrays, cotangents
    layout = Layout.of(inputs, batch)
    sizes = steps.prepare(layout, inputs, batch, rule)
    edges, d_initial = boundaries.scan(layout, inputs, dy, (initial, d_final), batch, sizes)
    d, shares = chunks.pull(layout, inputs, dy, batch, sizes, edges)
    d_dt, d_A, d_bias = steps.pull(layout, inputs, batch, sizes, shares, rule)

    def total(by_chunk: Array, like: Array | None) -> Array | None:
        if like is None:
            return None
        by_chunk = by_chunk.reshape(layout.chunks, *like.shape, -1)
        used = jnp.expand_dims(sizes.first < sizes.end, range(1, by_chunk.ndim))
        return jnp.sum(by_chunk, axis=(0, -1), where=used).astype(like.dtype)

    d_A, d_D, d_bias = total(d_A, inputs.A), total(d.D, inputs.D), total(d_bias, inputs.dt_bias)
    return d._replace(dt=d_dt, A=d_A, D=d_D, dt_bias=d_bias), d_initial, None
