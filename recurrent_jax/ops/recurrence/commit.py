"""RecoverSSM's records, and the commit that replays them."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from pallas_kernels.batch.commit import commit_stores
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.maths import widened
from pallas_kernels.recurrence.backends import COMMIT
from pallas_kernels.recurrence.step import Step
from recurrent_jax.ops.binding import Binding, Layer
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.docstrings import COMMON
from recurrent_jax.ops.packed import over_requests, put, put_histories, read_states, repeat
from recurrent_jax.ops.recurrence.tokenwise import repeat_heads
from recurrent_jax.plans.docstrings import documented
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


@documented(COMMON)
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

    It replays the records of a verify op from the state that the pool still holds, so no state is
    stored for each draft. This is vLLM's RecoverSSM.

    The new state goes to the request's slot. With a slot table (vLLM's align mode) it goes to the
    slot of the block that holds the last accepted token; and if that completes or leaves a block,
    that block's slot gets the state at its end.

    Args:
        records: From `ssd_verify` or `delta_rule_verify`, with the same plan and pool; None if
            `pool` is. For a stack of pools they are stacked over layers, as `lax.scan` returns
            them, unless `layer` is given.
        conv_window: `[requests, width, channels]`, from `conv_verify`, and stacked likewise; None
            if `conv_pool` is.
        pool: The recurrence's states `[slots, heads, rows, columns]`, a stack of them, or None.
            Donate it to update it in place.
        conv_pool: The convolution's states `[slots, history, channels]`, a stack of them, or None.
            Donate it too.
        plan: The plan that the verify ops took.
        $accepted
        layer: An integer, which may be traced: the one layer of the stacks to commit. By default
            every layer is committed.
        $backend

    Returns:
        `pool` and `conv_pool`, in their own dtypes: bfloat16, float16 or float32.

    Example:
        The state counts the tokens. Three are verified after ten, and two of them are accepted.

        >>> capacity = rj.Capacity(tokens=3, requests=1, slots=1, speculative_tokens=3)
        >>> plan = rj.plan_batch([3], computed=[10], slots=[0], speculative=True, capacity=capacity)
        >>> x, pool = jnp.ones((3, 1, 1)), jnp.full((1, 1, 1, 1), 10.0)
        >>> y, records = rj.ssd_verify(x, x[..., 0], jnp.zeros(1), x, x, pool, plan)
        >>> pool, _ = rj.recoverssm_commit(records, None, pool, None, plan, [2])
        >>> y.ravel().tolist(), pool.item()
        ([11.0, 12.0, 13.0], 12.0)

    References:
        Leviathan, Kalman and Matias, "Fast Inference from Transformers via Speculative Decoding",
        2022, for drafts and their acceptance. https://arxiv.org/abs/2211.17192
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
    """Checks the records, and returns their arrays with a leading axis of layers."""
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
    """Applies `body` to a pool for each layer in turn, a few requests at a time."""
    if target is None:
        return None
    pool, stack = target
    layers = len(jax.tree.leaves(stack)[0])

    def layer(i: Array, pool: Array) -> Array:
        view = batch.at_layer(i) if layers > 1 else batch

        def serve(requests: Array, pool: Array) -> Array:
            own = jax.tree.map(lambda x: x.at[i, requests].get(mode="clip"), stack)
            places = commit_stores(view, requests, accepted.at[requests].get(mode="clip"))
            return jnp.asarray(body(pool, own, view, requests, places))

        return over_requests(view, serve, pool)

    return repeat(jnp.int32(layers), layer, pool)


def _replay(pool: Array, records: Step, batch: Batch, requests: Array, places: _Places) -> Array:
    """Rebuilds the accepted states from the records, and writes each to its slot."""
    source = widened(read_states(pool, batch.slots(requests)))
    # The barrier ends the read before any write. Without it XLA may copy the pool.
    source, pool = lax.optimization_barrier((source, pool))
    records = records._replace(key=repeat_heads(records.key, pool.shape[1]))
    for slot, count, wanted in places:

        def advance(t: Array, states: Array, count: Array = count) -> Array:
            step = Step(*(x[:, t] for x in records))
            return jnp.where((t < count)[:, None, None, None], step.replay(states), states)

        pool = put(pool, slot, wanted, lax.fori_loop(0, batch.speculative_tokens, advance, source))
    return pool


def _compact(pool: Array, windows: Array, batch: Batch, requests: Array, places: _Places) -> Array:
    """Writes the conv history that ends at the last accepted token to each slot."""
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


_COMMIT = Op(
    "recoverssm_commit", _formula, _formula, COMMIT, derivative="packed_ssd or packed_delta_rule"
)
