"""The cotangents of Mamba-2 prefill's operands, from those of its results.

Five kernels run in turn:

    steps.prepare     finds each chunk's Δ and decays;
    boundaries.scan   finds the state and its cotangent at each chunk's edges;
    within.vjp        gives dx, and the cotangent of B·Cᵀ;
    across.vjp        gives dB, dC and dD;
    steps.vjp         gives the cotangents of dt, A and dt_bias.

On Hopper, one kernel can take the place of `within` and `across`. Nothing is kept from the forward
pass. While this runs, it holds two states for each chunk.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.sums import WHOLE, RowSums
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.backends import Implementation
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import cast_like, silu, widened
from pallas_kernels.ssd.backward import across, boundaries, steps, within
from pallas_kernels.ssd.backward.tiling import Boundaries, ByChunks, ChunkTiling, StepSizes
from pallas_kernels.ssd.inputs import SSDInputs, StepRule
from pallas_kernels.ssd.prefill import prefill


def gradients(
    arrays: tuple[SSDInputs, Array, Batch],
    _: None,
    cotangents: tuple[Array, Array],
    *,
    rule: StepRule,
    sums: RowSums = WHOLE,
    forward: Implementation = prefill,
    by_chunks: Callable[..., ByChunks] | None = None,
) -> tuple[SSDInputs, Array, None]:
    """Returns the cotangents of the inputs and of the initial states, and None for the batch.

    Every request must resume from a slot. `cotangents` are those of y and of the final
    states. A backend may bring its own `forward` kernel, and its own `by_chunks`.
    """
    inputs, initial, batch = arrays
    dy, d_final = cotangents
    if inputs.x.dtype == jnp.float16:  # The states and the products may leave its range.
        d_wide, d_initial, _ = gradients(
            (widened(inputs), initial, batch),
            None,
            (widened(dy), d_final),
            rule=rule,
            sums=sums,
        )
        narrow = cast_like(d_wide, like=inputs)
        return narrow._replace(A=d_wide.A, D=d_wide.D, dt_bias=d_wide.dt_bias), d_initial, None

    # The kernels know no gate. Its vjp needs the ungated outputs, which are computed again.
    z, d_z = inputs.z, None
    inputs = inputs._replace(z=None)
    if z is not None:
        ungated, _final = forward(inputs, initial, batch, rule=rule)
        dy, d_z = _gate_vjp(ungated, z, dy, batch)

    tiling = ChunkTiling.of(inputs, batch)
    sizes = steps.prepare(tiling, inputs, batch, rule)
    edges, d_initial = boundaries.scan(tiling, inputs, dy, (initial, d_final), batch, sizes)
    found = (by_chunks or _by_chunks)(tiling, inputs, dy, batch, sizes, edges)
    shares = found.within, found.across
    d_dt, d_A, d_bias = steps.vjp(tiling, inputs, batch, sizes, shares, rule)

    def total(by_chunk: Array, like: Array) -> Array:
        """Sums the shares of a parameter's cotangent, over the chunks that hold tokens."""
        shares = by_chunk.reshape(tiling.chunks, *like.shape, -1).sum(axis=-1)
        rows = jnp.where(sizes.first < sizes.end, sizes.first, -1)
        return sums.of_items(shares, rows, len(dy))

    d_D = None if found.d_D is None or inputs.D is None else total(found.d_D, inputs.D)
    d_dt_bias = None if inputs.dt_bias is None else total(d_bias, inputs.dt_bias)
    d_A = total(d_A, inputs.A)
    d_inputs = SSDInputs(
        x=found.d_x, dt=d_dt, A=d_A, B=found.d_B, C=found.d_C, D=d_D, z=d_z, dt_bias=d_dt_bias
    )
    return d_inputs, d_initial, None


def _by_chunks(
    tiling: ChunkTiling,
    inputs: SSDInputs,
    dy: Array,
    batch: Batch,
    sizes: StepSizes,
    edges: Boundaries,
) -> ByChunks:
    d_x, d_scores, from_within = within.vjp(tiling, inputs, dy, batch, sizes, edges.d_leaving)
    (d_B, d_C, d_D), from_across = across.vjp(tiling, inputs, (dy, d_scores), batch, sizes, edges)
    return ByChunks(d_x, d_B, d_C, d_D, from_within, from_across)


def _gate_vjp(y: Array, z: Array, d_gated: Array, batch: Batch) -> tuple[Array, Array]:
    """Returns the cotangents of y and z in y ⊙ silu(z)."""
    wide = (x.astype(jnp.float32) for x in (y, z))
    _, gate_vjp = jax.vjp(lambda y, z: y * silu(z), *wide)
    dy, d_z = gate_vjp(d_gated.astype(jnp.float32))
    real = (iota(len(z)) < batch.tokens)[:, None, None]
    return dy.astype(y.dtype), jnp.where(real, d_z, 0).astype(z.dtype)
