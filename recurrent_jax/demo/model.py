"""The demo's model: a Mamba-2 mixer and a sliding-window attention layer, on random inputs."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

import recurrent_jax as rj

Arrays: TypeAlias = dict[str, Any]

PAGE_SIZE = 64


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

    @property
    def inner(self) -> int:
        return self.ssd_heads * self.ssd_dim

    @property
    def conv_channels(self) -> int:
        return self.inner + 2 * self.groups * self.state

    @property
    def pages_per_request(self) -> int:
        return -(-(max(self.prompts) + self.decode_steps) // PAGE_SIZE)


FULL = Sizes(
    "Nemotron-3-Super's Mamba-2 layer and Mistral-7B's attention",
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
)


def normal(rng: np.random.Generator, *shape: int) -> Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32).astype(jnp.bfloat16))


def make_weights(sizes: Sizes, rng: np.random.Generator) -> Arrays:
    return {
        "conv": normal(rng, sizes.conv_channels, 4) / 2,
        "A": -jnp.geomspace(0.05, 8, sizes.ssd_heads),
        "D": normal(rng, sizes.ssd_heads),
        "dt_bias": normal(rng, sizes.ssd_heads) - 3,
        "norm": 1 + normal(rng, sizes.inner) / 8,
    }


def make_projections(sizes: Sizes, rng: np.random.Generator, *rows: int) -> Arrays:
    """Random stand-ins for what a model's input projections would give."""
    return {
        "xBC": normal(rng, *rows, sizes.conv_channels),
        "dt": normal(rng, *rows, sizes.ssd_heads),
        "z": normal(rng, *rows, sizes.inner),
        "q": normal(rng, *rows, sizes.heads, sizes.head_dim),
        "k": normal(rng, *rows, sizes.kv_heads, sizes.head_dim),
        "v": normal(rng, *rows, sizes.kv_heads, sizes.head_dim),
    }


def make_pools(sizes: Sizes) -> Arrays:
    slots = len(sizes.prompts)
    cache = (slots * sizes.pages_per_request, PAGE_SIZE, sizes.kv_heads, sizes.head_dim)
    return {
        "conv": jnp.zeros((slots, 3, sizes.conv_channels), jnp.bfloat16),
        "ssd": jnp.zeros((slots, sizes.ssd_heads, sizes.ssd_dim, sizes.state), jnp.float32),
        "k": jnp.zeros(cache, jnp.bfloat16),
        "v": jnp.zeros(cache, jnp.bfloat16),
    }


def step(
    sizes: Sizes,
    weights: Arrays,
    inputs: Arrays,
    pools: Arrays,
    plan: rj.Plan,
    call: Callable[..., Any],
) -> tuple[Arrays, Arrays]:
    """One step's outputs and pools. Each op runs as `call(op, *arrays, **options)`."""
    decoding = plan.capacity.tokens_per_request == 1
    conv, ssd = (rj.conv_decode, rj.ssd_decode) if decoding else (rj.conv_prefill, rj.ssd_prefill)
    tokens, pools = plan.capacity.tokens, dict(pools)

    mixed, pools["conv"] = call(
        conv, inputs["xBC"], weights["conv"], pools["conv"], plan, activation="silu"
    )
    x, b, c = jnp.split(mixed, [sizes.inner, sizes.inner + sizes.groups * sizes.state], axis=1)
    b, c = (m.reshape(tokens, sizes.groups, sizes.state) for m in (b, c))
    y, pools["ssd"] = call(
        ssd,
        x.reshape(tokens, sizes.ssd_heads, sizes.ssd_dim),
        inputs["dt"],
        weights["A"],
        b,
        c,
        pools["ssd"],
        plan,
        D=weights["D"],
        dt_bias=weights["dt_bias"],
        dt_softplus=True,
    )
    y = y.reshape(tokens, sizes.inner)
    y = call(
        rj.gated_rms_norm, y, inputs["z"], weights["norm"], group_size=sizes.inner // sizes.groups
    )

    caches = call(rj.write_kv_cache, inputs["k"], inputs["v"], pools["k"], pools["v"], plan)
    pools["k"], pools["v"] = caches
    attended = call(rj.paged_attention, inputs["q"], *caches, plan, window=sizes.window)
    return {"mamba2": y, "attention": attended}, pools
