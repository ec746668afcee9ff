"""Rotary position embeddings."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from recurrent_jax.layers.config import Config
from recurrent_jax.layers.weights import along
from recurrent_jax.ops.checks import positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope(Config):
    """Turns pair i of a head's channels by position × theta^(−2i / dim) / stretch[i].

    Attributes:
        dim: How many channels turn. The others pass through.
        theta: The base of the wavelengths.
        interleaved: Whether a pair is two neighbours, or channels i and i + dim / 2.
        stretch: A factor on each pair's wavelength, which expresses linear, Llama-3 and YaRN
            scaling. Ones by default.
        gain: A factor on the turned channels, as YaRN has.
    """

    dim: int
    theta: float = 10000.0
    interleaved: bool = False
    stretch: tuple[float, ...] | None = None
    gain: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % 2:
            raise ValueError(f"Rope.dim must be even, got {self.dim}")
        if self.stretch is not None:
            if np.shape(self.stretch) != (self.dim // 2,):
                raise ValueError(
                    f"Rope.stretch must have a factor for each of the {self.dim // 2} pairs, got "
                    f"{self.stretch!r}"
                )
            factors = tuple(positive("Rope.stretch", factor) for factor in self.stretch)
            object.__setattr__(self, "stretch", factors)


def frequencies(dim: int, theta: float) -> np.ndarray:
    return theta ** -(np.arange(0, dim, 2) / dim)


def rotate(rope: Rope | None, x: Array, positions: Array, start: int = 0) -> Array:
    """Turns the channels from `start` on of `x`, `[*positions.shape, heads, channels]`.

    The pairs come out in two halves even if they were interleaved, which no dot product notices.
    """
    if rope is None:
        return x
    rates = jnp.asarray(frequencies(rope.dim, rope.theta) / (rope.stretch or 1), jnp.float32)
    angles = positions.astype(jnp.float32)[..., None, None] * along(rates, x)
    cos, sin = rope.gain * jnp.cos(angles), rope.gain * jnp.sin(angles)
    u = x[..., start : start + rope.dim].astype(jnp.float32)
    a, b = (u[..., 0::2], u[..., 1::2]) if rope.interleaved else jnp.split(u, 2, axis=-1)
    halves = [part.astype(x.dtype) for part in (a * cos - b * sin, b * cos + a * sin)]

    def joined(x: Array, *halves: Array) -> Array:
        return jnp.concatenate([x[..., :start], *halves, x[..., start + rope.dim :]], axis=-1)

    def in_place(x: Array, *halves: Array) -> Array:
        x, turned = lax.optimization_barrier((x, jnp.concatenate(halves, axis=-1)))
        return lax.dynamic_update_slice_in_dim(x, turned, start, axis=-1)

    if not start:
        return joined(x, *halves)
    # Most of an MLA query does not turn. Once the reads have ended, XLA writes the rest in place.
    # On a CPU it drops the barrier, and JAX 0.10.2 may then write one half of each pair before it
    # has read that half for the other.
    result: Array = lax.platform_dependent(x, *halves, cpu=joined, default=in_place)
    return result


def dense_positions(x: Array) -> Array:
    """The positions of `[batch, time, …]`, as `[1, time]`."""
    return jnp.arange(x.shape[1], dtype=jnp.int32)[None]
