"""Gated RMSNorm over groups of channels.

With rms(x) = x / √(mean(x²) + eps) over a group, and an activation φ:

    y = w ⊙ rms(x ⊙ φ(gate))    or, with `norm_before_gate`,    y = w ⊙ rms(x) ⊙ φ(gate)

A program holds some rows of one group in its registers, so each input is read once.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.maths import activate
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, load_f32, store

_TILE_ELEMENTS = 2048  # A program takes as many rows as fit in this, and at least one.
_CHANNELS_PER_WARP = 512


@dataclasses.dataclass(frozen=True)
class NormOptions:
    """The static options of the norm."""

    activation: str
    norm_before_gate: bool
    eps: float


class NormTiling(NamedTuple):
    """The tile of one group that a program holds."""

    rows: int
    channels: int
    warps: int

    @classmethod
    def of(cls, rows: int, size: int) -> "NormTiling":
        channels = tile_size(size)
        return cls(
            rows=tile_size(rows, most=max(1, _TILE_ELEMENTS // channels)),
            channels=channels,
            warps=tile_size(channels // _CHANNELS_PER_WARP, least=4, most=32),
        )


def formula(x: Array, gate: Array, weight: Array, size: int, form: NormOptions) -> Array:
    """Computes the op in float32, over a last axis that holds `size` channels and then zeros."""
    gate = activate(gate, form.activation)
    if not form.norm_before_gate:
        x = x * gate
    y = x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) / size + form.eps) * weight
    return y * gate if form.norm_before_gate else y


def gated_rms_norm(
    x: Float[Array, "rows groups size"],
    gate: Float[Array, "rows groups size"],
    weight: Float[Array, "groups size"],
    *,
    form: NormOptions,
) -> Float[Array, "rows groups size"]:
    count, groups, size = x.shape
    height, width, warps = NormTiling.of(count, size)

    def kernel(program: Array, x: Ref, gate: Ref, weight: Ref, y: Ref) -> None:
        number, group = divide(program, groups)
        channels = block(0, width, size)
        tile = (block(number, height, count), group, channels)
        gain = load_f32(weight, group, channels)
        store(y, *tile, value=formula(load_f32(x, *tile), load_f32(gate, *tile), gain, size, form))

    results = launch(
        kernel,
        name="gated_rms_norm",
        inputs={"x": x, "gate": gate, "weight": weight},
        outputs={"y": jax.ShapeDtypeStruct(x.shape, x.dtype)},
        programs=pl.cdiv(count, height) * groups,
        warps=warps,
    )
    return jnp.asarray(results["y"])
