"""RecoverSSM's records, and the commit that replays them."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from pallas_kernels import commit as kernels
from pallas_kernels.batch import Batch
from pallas_kernels.commit_plan import writes
from pallas_kernels.stepwise import Step, window_obstacle
from pallas_kernels.tiles import iota
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.packed import float32, over_requests, put, put_histories, read_states, repeat
from recurrent_jax.ops.recurrence.tokenwise import repeat_heads
from recurrent_jax.plans.metadata import Ints
from recurrent_jax.plans.plan import Plan, accepted_counts

_Target: TypeAlias = tuple[Array, Any]  # A pool, and what is committed to it, by layer.
_Places: TypeAlias = list[tuple[Array, Array, Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Records:
    """What a verify op keeps of each token, so that `recoverssm_commit` can rebuild a state.

    It is a pytree whose leaves are private. Stack it over layers as `lax.scan` does its outputs.
    """

    _steps: Step


def recoverssm_commit(
    records: Records | None,
    conv_window: Float[Array, "*layers requests width channels"] | None,
    pool: Float[Array, "*layers slots heads rows columns"] | None,
    conv_pool: Float[Array, "*layers slots history channels"] | None,
    plan: Plan,
    accepted: Ints,
    *,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[Any, Any]:
    """Moves each speculative request's states past its accepted tokens, for all layers at once.

    The state goes to the request's slot. In align mode it goes to the block of the last accepted
    token; and if that completes or leaves a block, the block's slot gets the state at its end.

    Args:
        records, conv_window: From the verify ops, with the same plan and pools. They are stacked
            over layers if the pools are stacks, unless `layer` is given.
        pool, conv_pool: Donate them to update them in place. Either may be None, with its input.
        accepted: Each request's accepted drafts + 1, with `capacity.requests` entries. They are
            clamped to 0 … the request's length, and 0 changes nothing.
        layer: Commits that one layer of the stacks.

    Returns:
        `pool` and `conv_pool`.
    """
    stacked = layer is None and (
        getattr(conv_pool, "ndim", 0) == 4 if pool is None else getattr(pool, "ndim", 0) == 5
    )
    binding = Binding(plan, layer, speculative=True, stacked=stacked)
    for names, pair in (
        ("records and pool", (records, pool)),
        ("conv_window and conv_pool", (conv_window, conv_pool)),
    ):
        if (pair[0] is None) != (pair[1] is None):
            raise ValueError(f"{names} must be given together, or both be None")
    shapes, leading = binding.shapes, "layers " * stacked + "requests"
    shapes.fix("requests", plan.capacity.requests, "plan.capacity.requests")
    shapes.fix("window", binding.batch.speculative_tokens, "plan.capacity.speculative_tokens")

    states = windows = None
    if pool is not None:
        states = binding.pool("pool", pool, "heads rows columns"), _steps(binding, records, leading)
    if conv_pool is not None:
        slots = binding.pool("conv_pool", conv_pool, "history channels")
        window = shapes.array("conv_window", conv_window, f"{leading} width channels")
        if not 0 < shapes["width"] - shapes["window"] <= shapes["history"]:
            raise ValueError(
                f"conv_window must have speculative_tokens={shapes['window']} rows more than a "
                f"history of 1 to {shapes['history']}, got shape {window.shape}"
            )
        windows = slots, window.reshape(-1, *window.shape[-3:])
    results = _COMMIT(backend, states, windows, binding.batch, accepted_counts(plan, accepted))
    new, new_conv = (
        None if x is None else y.reshape(x.shape)
        for x, y in zip((pool, conv_pool), results, strict=True)
    )
    return new, new_conv


def _steps(binding: Binding, records: Any, leading: str) -> Step:
    """The records, with a leading axis of layers."""
    if not isinstance(records, Records):
        raise TypeError(f"records must be Records from a verify op, got {type(records).__name__}")
    shapes, given = binding.shapes, records._steps
    dims = Step(
        "heads rows",
        "key_heads columns",
        f"heads {'one' if given.decay.shape[-1] == 1 else 'columns'}",
    )
    arrays = [
        shapes.array("records", x, f"{leading} window {d}", [jnp.float32])
        for x, d in zip(given, dims, strict=True)
    ]
    shapes.divides("key_heads", "heads")
    return Step(*(x.reshape(-1, *x.shape[-4:]) for x in arrays))


def _each_layer(body: Any, target: _Target | None, batch: Batch, accepted: Array) -> Array | None:
    if target is None:
        return None
    pool, stack = target
    layers = len(jax.tree.leaves(stack)[0])

    def layer(i: Array, pool: Array) -> Array:
        view = batch.at_layer(i) if layers > 1 else batch

        def serve(requests: Array, pool: Array) -> Array:
            own = jax.tree.map(lambda x: x.at[i, requests].get(mode="clip"), stack)
            places = writes(view, requests, accepted.at[requests].get(mode="clip"))
            return jnp.asarray(body(pool, own, view, requests, places))

        return over_requests(view, serve, pool)

    return repeat(jnp.int32(layers), layer, pool)


def _replay(pool: Array, records: Step, batch: Batch, requests: Array, places: _Places) -> Array:
    source = float32(read_states(pool, batch.slots(requests)))
    source, pool = lax.optimization_barrier((source, pool))  # Or XLA may copy the pool.
    records = records._replace(key=repeat_heads(records.key, pool.shape[1]))
    for slot, count, wanted in places:

        def advance(t: Array, states: Array, count: Array = count) -> Array:
            step = Step(*(x[:, t] for x in records))
            return jnp.where((t < count)[:, None, None, None], step.replay(states), states)

        pool = put(pool, slot, wanted, lax.fori_loop(0, batch.speculative_tokens, advance, source))
    return pool


def _compact(pool: Array, windows: Array, batch: Batch, requests: Array, places: _Places) -> Array:
    history = iota(windows.shape[1] - batch.speculative_tokens)
    for slot, count, wanted in places:
        kept = windows[iota(len(requests))[:, None], count[:, None] + history]
        pool = put_histories(pool, slot, wanted, kept)
    return pool


def _formula(
    states: _Target | None, windows: _Target | None, batch: Batch, accepted: Array
) -> tuple[Any, Any]:
    return _each_layer(_replay, states, batch, accepted), _each_layer(
        _compact, windows, batch, accepted
    )


def _kernels(
    states: _Target | None, windows: _Target | None, batch: Batch, accepted: Array
) -> tuple[Any, Any]:
    return (
        states and kernels.commit_states(*states, batch, accepted),
        windows and kernels.commit_windows(*windows, batch, accepted),
    )


_COMMIT = Op(
    "recoverssm_commit",
    {"reference": _formula, "xla": _formula, "pallas": _kernels},
    derivative="packed_ssd or packed_delta_rule",
    limits=lambda _states, _windows, batch, _accepted: window_obstacle(batch),
)
