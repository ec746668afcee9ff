"""The cotangents of the gated RMSNorm's operands, from that of its result.

With u what is normalised, r = 1 / √(mean(u²) + eps), and n = r·u:

    d_u = r·(d_n − n·mean(d_n ⊙ n))

The rest is the product rule. A program takes one group through its share of one batch entry's rows,
and finds n again. XLA adds up the programs' shares of the weight's cotangent, in a fixed order.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import count_workers
from pallas_kernels.common.indexing import cdiv, divide
from pallas_kernels.common.maths import activate, activation_slope, widened
from pallas_kernels.common.tracing import Ref
from pallas_kernels.norm.kernel import NormOptions, NormTiling
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, load_f32, span, store

_LEAST_WARPS = 8  # An element takes about ten registers.
_WARPS_PER_SM = 128  # This bounds the size of the grid, and so the shares that are added up.


def gradients(
    arrays: tuple[Array, Array, Array], _: None, dy: Array, *, form: NormOptions
) -> tuple[Array, Array, Array]:
    """Takes x, the gate and dy as `[batch, rows, groups, size]`.

    Returns:
        The cotangents of x and the gate, and each batch entry's of the weight.
    """
    x, gate, weight = arrays
    entries, count, groups, size = x.shape
    height, width, warps = NormTiling.of(count, size)
    warps = max(warps, _LEAST_WARPS)
    tiles = pl.cdiv(count, height)
    workers = count_workers(tiles, entries * groups, _WARPS_PER_SM // warps)

    def kernel(
        program: Array, x: Ref, gate: Ref, weight: Ref, dy: Ref, d_x: Ref, d_gate: Ref, shares: Ref
    ) -> None:
        rest, group = divide(program, groups)
        entry, worker = divide(rest, workers)
        channels = block(0, width, size)
        gain = load_f32(weight, group, channels)

        def rows_of(i: Array) -> Axis:
            return span((worker + i * workers) * height, height, count)

        def load_tiles(i: Array) -> list[Array]:
            return [load(ref, entry, rows_of(i), group, channels) for ref in (x, gate, dy)]

        def run(i: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            share, operands = carry
            following = load_tiles(i + 1)  # Its loads overlap this tile's arithmetic.
            rows = rows_of(i)
            *by_element, d_gain = _vjp(widened(operands), gain, size, form)
            for ref, value in zip((d_x, d_gate), by_element, strict=True):
                store(ref, entry, rows, group, channels, value=value)
            # With no eps, an absent row's norm is NaN.
            return share + jnp.where(rows.index[:, None] < count, d_gain, 0), following

        zero = jnp.int32(0)
        carry = jnp.zeros((height, width), jnp.float32), load_tiles(zero)
        share, _ = lax.fori_loop(zero, cdiv(tiles - worker, workers), run, carry)
        store(shares, entry, worker, group, channels, value=share.sum(axis=0))

    results = launch(
        kernel,
        name="gated_rms_norm_gradients",
        inputs={"x": x, "gate": gate, "weight": weight, "dy": dy},
        outputs={
            "d_x": jax.ShapeDtypeStruct(x.shape, x.dtype),
            "d_gate": jax.ShapeDtypeStruct(gate.shape, gate.dtype),
            "shares": jax.ShapeDtypeStruct((entries, workers, groups, size), jnp.float32),
        },
        programs=entries * workers * groups,
        warps=warps,
    )
    return results["d_x"], results["d_gate"], results["shares"].sum(axis=1)


def _vjp(
    operands: list[Array], gain: Array, size: int, form: NormOptions
) -> tuple[Array, Array, Array]:
    """Takes tiles of x, the gate and dy. Returns the cotangents of x, the gate and the gain."""
    x, gate, dy = operands

    def mean(terms: Array) -> Array:
        return jnp.sum(terms, axis=-1, keepdims=True) / size

    active, slope = activate(gate, form.activation), activation_slope(gate, form.activation)
    u, d_scaled = (x, dy * active) if form.norm_before_gate else (x * active, dy)
    r = lax.rsqrt(mean(u * u) + form.eps)
    n, d_n = u * r, d_scaled * gain
    d_u = r * (d_n - n * mean(d_n * n))
    d_x, d_active = (d_u, dy * n * gain) if form.norm_before_gate else (d_u * active, d_u * x)
    return d_x, d_active * slope, d_scaled * n
