"""The sizes of the demo's model, and its random weights, inputs and empty pools."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Arrays: TypeAlias = dict[str, Any]

PAGE_SIZE = 64
DRAFTS = 3
TAPS, FEATURES = 4, 16


@dataclasses.dataclass(frozen=True)
class Sizes:
    name: str
    prompts: tuple[int, ...]
    decode_steps: int
    ssd_heads: int
    ssd_dim: int
    groups: int
    state: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int
    rank: int
    rope_dim: int
    top_k: int
    extent: int

    @property
    def inner(self) -> int:
        return self.ssd_heads * self.ssd_dim

    @property
    def conv_channels(self) -> int:
        return self.inner + 2 * self.groups * self.state

    @property
    def pages_per_request(self) -> int:
        return -(-(max(self.prompts) + self.decode_steps + 1 + DRAFTS) // PAGE_SIZE)


FULL = Sizes(
    "Nemotron-3-Super's Mamba-2, Kimi-Linear's KDA, Mistral-7B's attention, and MLA and "
    "Inkling layers of its size",
    prompts=(5000, 1, 700, 35, 1500, 256, 699),
    decode_steps=64,
    ssd_heads=128,
    ssd_dim=64,
    groups=8,
    state=128,
    heads=32,
    kv_heads=8,
    head_dim=128,
    window=4096,
    rank=512,
    rope_dim=64,
    top_k=2048,
    extent=1024,
)
SMALL = Sizes(
    "small, for a CPU",
    prompts=(200, 1, 70, 35),
    decode_steps=8,
    ssd_heads=4,
    ssd_dim=16,
    groups=2,
    state=16,
    heads=4,
    kv_heads=2,
    head_dim=32,
    window=48,
    rank=32,
    rope_dim=16,
    top_k=24,
    extent=32,
)


def normal(rng: np.random.Generator, *shape: int, mean: float = 0, spread: float = 1) -> Array:
    values = mean + spread * rng.standard_normal(shape, np.float32)
    return jax.device_put(values.astype(jnp.bfloat16))


def make_weights(sizes: Sizes, rng: np.random.Generator) -> Arrays:
    channels = sizes.kv_heads * sizes.head_dim
    return {
        "conv": normal(rng, sizes.conv_channels, TAPS, spread=1 / 2),
        "A": jax.device_put(-np.geomspace(0.05, 8, sizes.ssd_heads, dtype=np.float32)),
        "D": normal(rng, sizes.ssd_heads),
        "dt_bias": normal(rng, sizes.ssd_heads, mean=-3),
        "A_log": normal(rng, sizes.heads),
        "gate_bias": normal(rng, sizes.heads, sizes.head_dim, mean=-3),
        "norm": normal(rng, sizes.inner, mean=1, spread=1 / 8),
        "up": normal(rng, sizes.rank, sizes.heads, 2 * sizes.head_dim, spread=sizes.rank**-0.5),
        "kv_convs": [normal(rng, channels, TAPS, spread=1 / 2) for _ in "kv"],
        "qk_norms": [normal(rng, sizes.head_dim, mean=1, spread=1 / 8) for _ in "qk"],
        "rel_proj": normal(rng, FEATURES, sizes.extent, spread=FEATURES**-0.5),
    }


def make_projections(sizes: Sizes, rng: np.random.Generator, *rows: int) -> Arrays:
    """Draws random stand-ins for what a model's input projections would give."""
    heads, kv_heads, dim = sizes.heads, sizes.kv_heads, sizes.head_dim
    return {
        "xBC": normal(rng, *rows, sizes.conv_channels),
        "dt": normal(rng, *rows, sizes.ssd_heads),
        "z": normal(rng, *rows, sizes.inner),
        "kda": [normal(rng, *rows, heads, dim) for _ in ("q", "k", "v", "gate")],
        "beta": normal(rng, *rows, heads),
        "q": normal(rng, *rows, heads, dim),
        "kv": [normal(rng, *rows, kv_heads, dim) for _ in "kv"],
        "mla_q": normal(rng, *rows, heads, dim + sizes.rope_dim),
        "latent": [normal(rng, *rows, width) for width in (sizes.rank, sizes.rope_dim)],
        "qkvr": normal(rng, *rows, (heads + 2 * kv_heads) * dim + heads * FEATURES),
    }


def make_pools(sizes: Sizes) -> Arrays:
    slots, dim = len(sizes.prompts), sizes.head_dim
    pages = slots * sizes.pages_per_request

    def zeros(*shape: int, dtype: Any = jnp.bfloat16) -> Array:
        return jax.device_put(np.zeros(shape, dtype))

    def keys_and_values() -> list[Array]:
        return [zeros(pages, PAGE_SIZE, sizes.kv_heads, dim) for _ in "kv"]

    return {
        "conv": zeros(slots, TAPS - 1, sizes.conv_channels),
        "ssd": zeros(slots, sizes.ssd_heads, sizes.ssd_dim, sizes.state, dtype=np.float32),
        "kda": zeros(slots, sizes.heads, dim, dim, dtype=np.float32),
        "kv": keys_and_values(),
        "latent": zeros(pages, PAGE_SIZE, sizes.rank + sizes.rope_dim),
        "inkling": [zeros(pages, sizes.kv_heads, PAGE_SIZE, 2 * dim), *keys_and_values()],
    }
