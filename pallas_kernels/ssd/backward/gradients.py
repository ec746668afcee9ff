"""The cotangents of Mamba-2 prefill's operands, from those of its results.

Nothing is kept from the forward pass. While this runs, it holds two states for each chunk.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import narrowed, silu, widened
from pallas_kernels.ssd.backward import across, boundaries, steps, within
from pallas_kernels.ssd.backward.tiling import ChunkTiling
from pallas_kernels.ssd.inputs import SSDInputs, StepSize
from pallas_kernels.ssd.prefill import prefill


def gradients(
    arrays: tuple[SSDInputs, Array, Batch],
    _: None,
    cotangents: tuple[Array, Array],
    *,
    rule: StepSize,
) -> tuple[SSDInputs, Array, None]:
    """Request i starts from state i, and ends in it."""
    (inputs, initial, batch), (dy, d_final) = arrays, cotangents
    if inputs.x.dtype == jnp.float16:  # The states and the products may leave its range.
        wide = gradients((widened(inputs), initial, batch), None, (widened(dy), d_final), rule=rule)
        return narrowed(wide[0], like=inputs), wide[1], None
    z, d_z, inputs = inputs.z, None, inputs._replace(z=None)
    if z is not None:
        dy, d_z = _gate_vjp(prefill(inputs, initial, batch, rule=rule)[0], z, dy, batch)

    tiling = ChunkTiling.of(inputs, batch)
    sizes = steps.prepare(tiling, inputs, batch, rule)
    edges, d_initial = boundaries.scan(tiling, inputs, dy, (initial, d_final), batch, sizes)
    d_x, d_scores, inner = within.vjp(tiling, inputs, dy, batch, sizes, edges.d_leaving)
    (d_B, d_C, d_D), outer = across.vjp(tiling, inputs, (dy, d_scores), batch, sizes, edges)
    d_dt, d_A, d_bias = steps.vjp(tiling, inputs, batch, sizes, (inner, outer), rule)

    def total(by_chunk: Array, like: Array) -> Array:
        by_chunk = by_chunk.reshape(tiling.chunks, *like.shape, -1)
        used = jnp.expand_dims(sizes.first < sizes.end, range(1, by_chunk.ndim))
        return jnp.sum(by_chunk, axis=(0, -1), where=used).astype(like.dtype)

    d_D = None if d_D is None or inputs.D is None else total(d_D, inputs.D)
    of_bias = None if inputs.dt_bias is None else total(d_bias, inputs.dt_bias)
    return SSDInputs(d_x, d_dt, total(d_A, inputs.A), d_B, d_C, d_D, d_z, of_bias), d_initial, None


def _gate_vjp(y: Array, z: Array, d_gated: Array, batch: Batch) -> tuple[Array, Array]:
    """The cotangents of y and z in y ⊙ silu(z)."""
    wide = (x.astype(jnp.float32) for x in (y, z))
    dy, d_z = jax.vjp(lambda y, z: y * silu(z), *wide)[1](d_gated.astype(jnp.float32))
    real = (iota(len(z)) < batch.tokens)[:, None, None]
    return dy.astype(y.dtype), jnp.where(real, d_z, 0).astype(z.dtype)
