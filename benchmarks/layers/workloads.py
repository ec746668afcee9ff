"""The layers, the stack and the batches that are timed."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import recurrent_jax as rj
from benchmarks.layers.programs import Program
from examples.serving.model import Model
from recurrent_jax.layers import (
    KDA,
    MLA,
    Attention,
    GatedDeltaNet,
    Indexer,
    Inkling,
    Layer,
    Mamba2,
    Rope,
)

_DTYPE = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Batch:
    """Equal requests. Each brings `new` tokens, after `computed`."""

    requests: int
    new: int
    computed: int
    page_size: int
    hit: bool = False  # Whether all resume from the same slot and pages.

    def arguments(self, conv: bool = False) -> dict[str, Any]:
        """Those of `plan_batch`."""
        count, size = self.requests, self.page_size
        width = -(-(self.computed + self.new) // size)
        table = np.arange(count * width, dtype=np.int32).reshape(count, width)
        sizes: dict[str, Any] = {"pages": table.size, "page_size": size, "pages_per_request": width}
        more: dict[str, Any] = {}
        if conv:
            sizes |= {f"conv_{name}": value for name, value in sizes.items()} | {"conv_width": 4}
            more["conv_table"] = table
        if self.hit:
            table[:, : self.computed // size] = table[0, : self.computed // size]
            more["source_slots"] = np.full(count, count)
        capacity = rj.Capacity(
            tokens=count * self.new,
            requests=count,
            tokens_per_request=self.new,
            slots=count + 1,
            **sizes,
        )
        return more | {
            "lengths": np.full(count, self.new),
            "computed": np.full(count, self.computed),
            "slots": np.arange(count),
            "page_table": table,
            "capacity": capacity,
        }


@dataclasses.dataclass(frozen=True)
class Workloads:
    layers: dict[str, Layer]
    pattern: tuple[Layer, ...]
    repeats: int
    inner: int  # Of each MLP.
    batches: dict[str, Batch]


def real() -> Workloads:
    """The stack has the sizes of transformers' default Qwen3.5, with 24 layers."""
    delta = GatedDeltaNet(hidden=4096, heads=32, key_heads=16, key_dim=128, value_dim=128)
    gated = Attention(
        hidden=4096, heads=16, kv_heads=4, dim=256, rope=Rope(dim=64), qk_norm=True, gated=True
    )
    dots: dict[str, Any] = {"rank": 1024, "q_rank": 1024, "nope_dim": 192, "rope_dim": 64}
    dots |= dict.fromkeys(("rescale", "rope_key_norm", "gated"), True)
    narrow: dict[str, Any] = dots | {"rank": 512, "nope_dim": 128}
    turn = Rope(dim=64, interleaved=True)
    layers: dict[str, Layer] = {
        "Mamba-2": Mamba2(hidden=4096, heads=128, dim=64, state=128, groups=8),
        "KDA": KDA(hidden=2304, heads=32, key_dim=128, value_dim=128),
        "Gated DeltaNet": delta,
        "GQA": Attention(hidden=4096, heads=32, kv_heads=8, dim=128, rope=Rope(dim=128)),
        "sliding MLA": MLA(hidden=5120, heads=64, v_dim=128, window=513, rope=turn, **dots),
        "sparse MLA": MLA(
            hidden=5120,
            heads=128,
            v_dim=128,
            rope=turn,
            indexer=Indexer(heads=64, dim=128, top_k=2048, rope=Rope(dim=64)),
            **narrow,
        ),
        "local Inkling": Inkling(
            hidden=6144, heads=64, kv_heads=16, dim=128, extent=512, window=512
        ),
        "global Inkling": Inkling(hidden=6144, heads=64, kv_heads=8, dim=128, extent=1024),
    }
    batches = {
        "prefill": Batch(4, 2048, 0, 128),
        "decode": Batch(128, 1, 2047, 128),
        "hit": Batch(4, 256, 1792, 128, hit=True),
    }
    return Workloads(layers, (delta, delta, delta, gated), 6, 12288, batches)


def tiny() -> Workloads:
    attention = Attention(hidden=16, heads=1, kv_heads=1, dim=16, rope=Rope(dim=16))
    batches = {
        "prefill": Batch(2, 16, 0, 8),
        "decode": Batch(2, 1, 15, 8),
        "hit": Batch(2, 8, 8, 8, hit=True),
    }
    return Workloads({"GQA": attention}, (attention,), 2, 16, batches)


def layer_program(layer: Layer, batch: Batch) -> Program:
    plan = rj.plan_batch(**batch.arguments(conv=isinstance(layer, Inkling)))

    def step(cache: Any, arrays: Any, plan: rj.Plan) -> tuple[Any, Any]:
        y, cache = layer.step(arrays[0], arrays[1], cache, plan)
        return cache, y

    cache = jax.eval_shape(lambda: layer.init_cache(plan.capacity, dtype=_DTYPE))
    x = jax.ShapeDtypeStruct((plan.capacity.tokens, layer.hidden), _DTYPE)
    return Program(step, cache, (_weights(layer), x), plan)


def stack_program(work: Workloads, batch: Batch, backend: rj.Backend, scan: bool) -> Program:
    """The serving example's model, from its embedding to its last block."""
    pattern, repeats = (work.pattern, work.repeats) if scan else (work.pattern * work.repeats, 1)
    model, plan = Model(pattern, repeats, backend=backend), rj.plan_batch(**batch.arguments())
    hidden, tokens = pattern[0].hidden, plan.capacity.tokens

    def step(caches: Any, weights: Any, plan: rj.Plan) -> tuple[Any, Any]:
        x, caches, _ = model.forward(weights, caches, jnp.arange(tokens), plan, mixed=True)
        return caches, x

    def block(layer: Layer) -> Any:
        mlp = dict.fromkeys(("gate", "up"), (work.inner, hidden)) | {"down": (hidden, work.inner)}
        shapes = {name: jax.ShapeDtypeStruct(shape, _DTYPE) for name, shape in mlp.items()}
        shapes |= dict.fromkeys(("norm", "mlp_norm"), jax.ShapeDtypeStruct((hidden,), jnp.float32))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((repeats, *x.shape), x.dtype),
            shapes | {"mixer": _weights(layer)},
        )

    blocks = {layer: block(layer) for layer in set(pattern)}
    embedding = jax.ShapeDtypeStruct((tokens, hidden), _DTYPE)
    weights = {"embedding": embedding, "blocks": [blocks[layer] for layer in pattern]}
    caches = jax.eval_shape(lambda: model.init_caches(plan.capacity, _DTYPE))
    return Program(step, caches, weights, plan)


def _weights(layer: Layer) -> Any:
    return jax.eval_shape(lambda: layer.init_weights(jax.random.key(0), dtype=_DTYPE))
