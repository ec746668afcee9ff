"""The first of verify's two kernels: all that can be known of the tokens without the state.

With G_t the product of the decays up to token t, and x that token's key or query:

    S_t x = S₀ (G_t ⊙ x) + Σ_{s ≤ t} update_s · overlap(s, t)
    overlap(s, t) = ⟨key_s ⊙ the decays after s up to t, x⟩

A *probe* is G_t ⊙ x together with its overlaps. A key's probe stops at s < t, since the key reads
the state before its own update. A program finds one head's probes for each of its worker's
requests, and records the keys and decays that `commit` will need.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import Index, divide, iota, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.step import LoadToken, Operands, Token, decay_axis
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, store

_PROGRAMS_PER_SM = 32
# Both kernels unroll a window of up to so many tokens, and loop over a longer one. Triton takes
# seven times as long to compile twice as many.
UNROLLED_TOKENS = 8
_ALIGNMENT = 4  # A thread loads so many floats at once.


class StateProbe(NamedTuple):
    """Every token's probe, for the keys or for the queries.

    A scalar G is kept out of the vector, so that the heads of one key head can share it.

    Attributes:
        vectors: `[requests, tokens, heads, columns]` of G ⊙ x. With a scalar G, it holds x alone,
            for each key head.
        weights: `[requests, tokens, heads, entries]`. Entry 0 is the factor on S₀·vector, which is
            a scalar G or else 1. Those of `overlap_entries` are the overlaps with each token s.
    """

    vectors: Ref
    weights: Ref


class StateProbes(NamedTuple):
    key: StateProbe | None  # Only a rule that erases reads the state with its keys.
    query: StateProbe


def overlap_entries(window: int) -> range:
    """Where a row of `StateProbe.weights` holds its overlaps.

    A loop loads them as one vector, so there they are aligned, and zero for the tokens to come.
    """
    if window <= UNROLLED_TOKENS:
        return range(1, 1 + window)
    return range(_ALIGNMENT, _ALIGNMENT + tile_size(window))


class _KeyList(NamedTuple):
    """Each key_s ⊙ the decays after s so far, as a vector for each token."""

    keys: list[Array]

    def decayed(self, decay: Array) -> "_KeyList":
        return _KeyList([x * decay for x in self.keys])

    def with_key(self, _: Index, key: Array) -> "_KeyList":
        return _KeyList([*self.keys, key])

    def overlaps(self, x: Array, entries: range) -> list[tuple[Any, Array]]:
        """Returns the overlaps with x, each after the entry that takes it."""
        return [(entries[s], jnp.sum(x * key)) for s, key in enumerate(self.keys)]


class _KeyTile(NamedTuple):
    """The same as the rows of one tile, which a loop can carry. Rows of tokens to come are zero."""

    keys: Array

    def decayed(self, decay: Array) -> "_KeyTile":
        return _KeyTile(self.keys * decay)

    def with_key(self, t: Index, key: Array) -> "_KeyTile":
        return _KeyTile(jnp.where(iota(len(self.keys))[:, None] == t, key, self.keys))

    def overlaps(self, x: Array, entries: range) -> list[tuple[Any, Array]]:
        return [(Axis(entries.start + iota(len(entries))), jnp.sum(self.keys * x, axis=1))]


class _History(NamedTuple):
    """What the tokens up to t leave for the next one."""

    decay: Array  # G_t
    keys: _KeyList | _KeyTile


def find_probes(
    load_token: LoadToken, inputs: Operands, batch: Batch, rule: Any, heads: int, width: int
) -> tuple[StateProbes, Array, Array]:
    """Returns the probes for states of `width` columns, and the records' keys and decays."""
    key_heads, decay_size = inputs.record_sizes
    window = batch.speculative_tokens
    entries = overlap_entries(window)
    workers = count_workers(batch.requests, heads, _PROGRAMS_PER_SM)

    def kernel(
        program: Array, inputs: Operands, batch: Batch, key: Ref, decay: Ref, probes: StateProbes
    ) -> None:
        worker, head = divide(program, heads)
        columns = block(0, tile_size(width), width)
        tile = (head, block(0, 1, 1), columns)  # Nothing here depends on the state's rows.

        def run(request: Array) -> None:
            def store_once(ref: Ref, t: Index, vector: Array) -> None:
                """Of the heads that share a row of `ref`, only the first stores it."""
                shared_head, member = divide(head, heads // ref.shape[2])
                store(ref, request, t, shared_head, columns, value=vector, where=member == 0)

            def store_probe(probe: StateProbe, t: Index, x: Array, seen: _History) -> None:
                in_vector, factor = (1.0, seen.decay) if decay_size == 1 else (seen.decay, 1.0)
                store_once(probe.vectors, t, x * in_vector)
                for entry, weight in [(0, factor), *seen.keys.overlaps(x, entries)]:
                    store(probe.weights, request, t, head, entry, value=weight)

            def run_token(t: Index, token: Token, real: Array, earlier: _History) -> _History:
                q, k, g = (jnp.where(real, x, 0) for x in (token.query, token.key, token.decay))
                store_once(key, t, k)
                store(decay, request, t, head, decay_axis(tile, decay_size), value=g)

                if decay_size == 1 and g.ndim:  # A per-channel gate on keys of size 1.
                    g = jnp.sum(g)
                before = _History(earlier.decay * g, earlier.keys.decayed(g))
                after = before._replace(keys=before.keys.with_key(t, k))
                if probes.key is not None:
                    store_probe(probes.key, t, k, before)
                store_probe(probes.query, t, q, after)
                return after

            start, end = batch.rows(request)
            live = batch.slots(request).live

            def run_unrolled() -> None:
                real = [live & (start + t < end) for t in range(window)]
                tokens = [load_token(inputs, start + t, real[t], tile, rule) for t in range(window)]
                history = _History(jnp.float32(1), _KeyList([]))
                for t, token in enumerate(tokens):
                    history = run_token(t, token, real[t], history)

            def run_looped() -> None:
                def turn(t: Array, history: _History) -> _History:
                    real = live & (start + t < end)
                    token = load_token(inputs, start + t, real, tile, rule)
                    return run_token(t, token, real, history)

                no_decay = jnp.ones(() if decay_size == 1 else tile_size(width), jnp.float32)
                no_keys = _KeyTile(jnp.zeros((len(entries), tile_size(width)), jnp.float32))
                lax.fori_loop(jnp.int32(0), jnp.int32(window), turn, _History(no_decay, no_keys))

            (run_unrolled if window <= UNROLLED_TOKENS else run_looped)()

        for_each(worker, workers, batch.requests, run, most=batch.requests)

    probe = StateProbe(
        vectors=by_token(batch, key_heads if decay_size == 1 else heads, width),
        weights=by_token(batch, heads, entries.stop),
    )
    results = launch(
        kernel,
        name=f"{rule.family}_activate",
        inputs={"inputs": inputs, "batch": batch},
        outputs={
            "key": by_token(batch, key_heads, width),
            "decay": by_token(batch, heads, decay_size),
            "probes": StateProbes(key=probe if rule.erases else None, query=probe),
        },
        programs=workers * heads,
        warps=1,
    )
    return results["probes"], results["key"], results["decay"]


def by_token(batch: Batch, *shape: int) -> jax.ShapeDtypeStruct:
    """Declares a float32 array of `[requests, speculative tokens, *shape]`."""
    return jax.ShapeDtypeStruct((batch.requests, batch.speculative_tokens, *shape), jnp.float32)
