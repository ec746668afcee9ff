"""Rotary position embeddings."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from recurrent_jax.layers.config import Config
from recurrent_jax.layers.weights import along
from recurrent_jax.ops.checks import FLOATS, INTEGERS, broadcasts_to, check_array, positive
from recurrent_jax.ops.documents import bounds, starts_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope(Config):
    """Rotary position embeddings (RoPE), as an option of a layer or through `apply`.

    Pair i of a head's channels is rotated by the angle position × theta^(−2i / dim) / stretch[i].

    Attributes:
        dim: How many channels are rotated, an even number. The others pass through.
        theta: The base of the wavelengths; 10,000 by default.
        interleaved: Whether a pair is two neighbours. By default it is channels i and i + dim / 2.
        stretch: `dim / 2` factors, one on each pair's wavelength, which express linear, Llama-3 and
            YaRN scaling. Ones by default.
        gain: A factor on the rotated channels, as YaRN has; 1 by default.

    References:
        Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding", 2021.
        https://arxiv.org/abs/2104.09864

        Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models", 2023.
        https://arxiv.org/abs/2309.00071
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

    def apply(
        self, x: Float[Array, "*tokens heads channels"], positions: Int[Array, "*#tokens"]
    ) -> Float[Array, "*tokens heads channels"]:
        """Rotates the first `dim` channels of queries or keys. It is differentiable.

        Args:
            x: `[..., heads, channels]`, in bfloat16, float16 or float32.
            positions: Integers `[...]`, such as `plan.positions`. They broadcast to the axes of `x`
                before the heads, so `[time]` serves `[batch, time, heads, channels]`.

        Returns:
            An array with the shape and dtype of `x`, and with each pair in its place.

        Example:
            >>> x = jnp.array([[[1.0, 0.0]]] * 2)
            >>> (100 * rj.layers.Rope(dim=2).apply(x, jnp.arange(2))).round().tolist()
            [[[100.0, 0.0]], [[54.0, 84.0]]]
        """
        check_array("x", x, FLOATS)
        check_array("positions", positions, INTEGERS)
        if x.ndim < 2 or x.shape[-1] < self.dim:
            raise ValueError(f"x must have shape [..., heads, {self.dim} or more], got {x.shape}")
        tokens, given = x.shape[:-2], positions.shape
        if not broadcasts_to(given, tokens):
            raise ValueError(
                f"positions must broadcast to {tokens}, the axes of x before its heads; got {given}"
            )
        y = rotate(self, jnp.asarray(x), lax.broadcast_to_rank(positions, len(tokens)))
        if not self.interleaved:
            return y
        pairs = jnp.stack(jnp.split(y[..., : self.dim], 2, axis=-1), axis=-1)
        return jnp.concatenate([lax.collapse(pairs, -2), y[..., self.dim :]], axis=-1)


def frequencies(dim: int, theta: float) -> np.ndarray:
    return theta ** -(np.arange(0, dim, 2) / dim)


def rotate(rope: Rope | None, x: Array, positions: Array, start: int = 0) -> Array:
    """Rotates the channels from `start` on of `x`, which is `[*positions.shape, heads, channels]`.

    The pairs come out in two halves even if they were interleaved, which changes no dot product.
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
    # RoPE rotates little of an MLA query. After the barrier, XLA writes that part in place.
    # On a CPU it drops the barrier, and JAX 0.10.2 may then write one half of each pair before it
    # has read that half for the other.
    result: Array = lax.platform_dependent(x, *halves, cpu=joined, default=in_place)
    return result


def dense_positions(x: Array, segment_ids: Array | None = None) -> Array:
    """Returns each token's position in its document, as `[batch or 1, time]`."""
    time = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    return time if segment_ids is None else time - bounds(starts_of(segment_ids))[0]
