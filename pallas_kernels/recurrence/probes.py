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
from jax import Array

from pallas_kernels.batch.schedule import count_workers, for_each
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.step import LoadToken, Operands, decay_axis
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import block, store

_PROGRAMS_PER_SM = 32


class StateProbe(NamedTuple):
    """Every token's probe, for the keys or for the queries.

    A scalar G is kept out of the vector, so that the heads of one key head can share it.

    Attributes:
        vectors: `[requests, tokens, heads, columns]` of G ⊙ x. With a scalar G, it holds x alone,
            for each key head.
        weights: `[requests, tokens, heads, 1 + tokens]`. First comes the factor on S₀·vector, which
            is a scalar G or else 1, and then the overlap with each token s.
    """

    vectors: Ref
    weights: Ref


class StateProbes(NamedTuple):
    key: StateProbe | None  # Only a rule that erases reads the state with its keys.
    query: StateProbe


def find_probes(
    load_token: LoadToken, inputs: Operands, batch: Batch, rule: Any, heads: int, width: int
) -> tuple[StateProbes, Array, Array]:
    """Returns the probes for states of `width` columns, and the records' keys and decays."""
    key_heads, decay_size = inputs.record_sizes
    window = batch.speculative_tokens
    workers = count_workers(batch.requests, heads, _PROGRAMS_PER_SM)

    def kernel(
        program: Array, inputs: Operands, batch: Batch, key: Ref, decay: Ref, probes: StateProbes
    ) -> None:
        worker, head = divide(program, heads)
        columns = block(0, tile_size(width), width)
        tile = (head, block(0, 1, 1), columns)  # Nothing here depends on the state's rows.

        def run(request: Array) -> None:
            def store_once(ref: Ref, t: int, vector: Array) -> None:
                """Of the heads that share a row of `ref`, only the first stores it."""
                shared_head, member = divide(head, heads // ref.shape[2])
                store(ref, request, t, shared_head, columns, value=vector, where=member == 0)

            def store_probe(
                probe: StateProbe, t: int, x: Array, keys: list[Array], in_vector: Any, factor: Any
            ) -> None:
                """Stores the probe of x, where G_t = in_vector · factor."""
                store_once(probe.vectors, t, x * in_vector)
                overlaps = [jnp.sum(x * decayed_key) for decayed_key in keys]
                for s, weight in enumerate([factor, *overlaps]):
                    store(probe.weights, request, t, head, s, value=weight)

            start, end = batch.rows(request)
            live = batch.slots(request).live
            real = [live & (start + t < end) for t in range(window)]
            tokens = [load_token(inputs, start + t, real[t], tile, rule) for t in range(window)]

            total_decay = jnp.float32(1)  # G_t
            decayed_keys: list[Array] = []  # Each key_s ⊙ the decays after s up to t.
            for t, token in enumerate(tokens):
                q, k, g = (jnp.where(real[t], x, 0) for x in (token.query, token.key, token.decay))
                store_once(key, t, k)
                store(decay, request, t, head, decay_axis(tile, decay_size), value=g)

                total_decay *= g
                earlier_keys = [x * g for x in decayed_keys]
                decayed_keys = [*earlier_keys, k]
                in_vector, factor = (1.0, total_decay) if decay_size == 1 else (total_decay, 1.0)
                if jnp.ndim(factor):  # A per-channel gate on keys of size 1 is a vector of one.
                    factor = jnp.sum(factor)
                if probes.key is not None:
                    store_probe(probes.key, t, k, earlier_keys, in_vector, factor)
                store_probe(probes.query, t, q, decayed_keys, in_vector, factor)

        for_each(worker, workers, batch.requests, run, most=batch.requests)

    probe = StateProbe(
        vectors=by_token(batch, key_heads if decay_size == 1 else heads, width),
        weights=by_token(batch, heads, 1 + window),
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
