"""The demo's model: a Mamba-2 mixer, a KDA layer and sliding-window attention, on random inputs."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

import recurrent_jax as rj

Arrays: TypeAlias = dict[str, Any]

PAGE_SIZE = 64
DRAFTS = 3

_Ops: TypeAlias = tuple[Callable[..., Any], ...]
_PREFILL: _Ops = (rj.conv_prefill, rj.ssd_prefill, rj.delta_rule_prefill)
_DECODE: _Ops = (rj.conv_decode, rj.ssd_decode, rj.delta_rule_decode)
_VERIFY: _Ops = (rj.conv_verify, rj.ssd_verify, rj.delta_rule_verify)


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
        return -(-(max(self.prompts) + self.decode_steps + 1 + DRAFTS) // PAGE_SIZE)


FULL = Sizes(
    "Nemotron-3-Super's Mamba-2, Kimi-Linear's KDA and Mistral-7B's attention",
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
        "A_log": normal(rng, sizes.heads),
        "gate_bias": normal(rng, sizes.heads, sizes.head_dim) - 3,
        "norm": 1 + normal(rng, sizes.inner) / 8,
    }


def make_projections(sizes: Sizes, rng: np.random.Generator, *rows: int) -> Arrays:
    """Random stand-ins for what a model's input projections would give."""
    return {
        "xBC": normal(rng, *rows, sizes.conv_channels),
        "dt": normal(rng, *rows, sizes.ssd_heads),
        "z": normal(rng, *rows, sizes.inner),
        "kda": [normal(rng, *rows, sizes.heads, sizes.head_dim) for _ in ("q", "k", "v", "gate")],
        "beta": normal(rng, *rows, sizes.heads),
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
        "kda": jnp.zeros((slots, sizes.heads, sizes.head_dim, sizes.head_dim), jnp.float32),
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
    tokens, speculating = plan.capacity.tokens, plan.capacity.speculative_tokens is not None
    conv, ssd, kda = (
        _DECODE if plan.capacity.tokens_per_request == 1 else _VERIFY if speculating else _PREFILL
    )

    new = {}  # The pools; or, from a verify, what a commit needs.
    mixed, new["conv"] = call(
        conv, inputs["xBC"], weights["conv"], pools["conv"], plan, activation="silu"
    )
    x, b, c = jnp.split(mixed, [sizes.inner, sizes.inner + sizes.groups * sizes.state], axis=1)
    b, c = (m.reshape(tokens, sizes.groups, sizes.state) for m in (b, c))
    y, new["ssd"] = call(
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

    gate = {"A_log": weights["A_log"], "dt_bias": weights["gate_bias"]}
    o, new["kda"] = call(kda, *inputs["kda"], inputs["beta"], pools["kda"], plan, **gate)
    if speculating:
        accepted = 1 + jnp.arange(plan.capacity.requests) % (1 + DRAFTS)  # A sampler would decide.
        new["ssd"], new["conv"] = call(
            rj.recoverssm_commit,
            new["ssd"],
            new["conv"],
            pools["ssd"],
            pools["conv"],
            plan,
            accepted,
        )
        new["kda"], _ = call(
            rj.recoverssm_commit, new["kda"], None, pools["kda"], None, plan, accepted
        )

    caches = call(rj.write_kv_cache, inputs["k"], inputs["v"], pools["k"], pools["v"], plan)
    new["k"], new["v"] = caches
    attended = call(rj.paged_attention, inputs["q"], *caches, plan, window=sizes.window)
    return {"mamba2": y, "kda": o, "attention": attended}, new
