"""Takes some rows of a state through one request's draft tokens, inside the verify kernel.

With S₀ the state before the drafts, and G_t the product of the decays up to token t:

    read(x, n) = S₀ (G_t ⊙ x) + Σ_{s < n} update_s · ⟨key_s ⊙ the decays after s up to t, x⟩
    update_t   = value_t − erase_t · read(key_t, t)
    output_t   = (read(query_t, t + 1) + skip_t) ⊙ gate_t

`probes` has found G_t ⊙ x and those inner products, the overlaps. No later token enters a token's
sums, even times zero, so NaN in a rejected draft spoils no accepted one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import for_each
from pallas_kernels.batch.table import Slots
from pallas_kernels.common.indexing import Index, cdiv, div, iota
from pallas_kernels.common.maths import sum_of_products
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.probes import StateProbe, StateProbes, overlap_entries
from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.recurrence.step import Token
from pallas_kernels.triton_lib.tiles import Axis, load, load_f32, rearrange, span

FOLDED_ROWS = 4  # Of a state with 128 columns, a warp covers 32 columns in so many rows at once.
_HELD_COLUMNS = 1024  # The probes stay in registers if they have at most so many columns in all.


class Share(NamedTuple):
    """A program's rows of one head's state, in tiles whose columns are cut into slices.

    The rows' indices are reshaped into groups of `FOLDED_ROWS`, and each vector is repeated as
    often. A thread then loads the very entries that it needs, and none pass through smem.
    """

    head: Array
    first: Array
    stop: Array
    tile_rows: int
    slices: list[Axis]
    repeated: list[Axis]  # The slices, as a vector is loaded.

    @classmethod
    def of(
        cls, head: Array, rows: tuple[Array, Array], tile_rows: int, slices: list[Axis]
    ) -> "Share":
        return cls(head, *rows, tile_rows, slices, [_repeat(part) for part in slices])

    @property
    def tiles(self) -> Array:
        return cdiv(self.stop - self.first, self.tile_rows)

    def rows(self, tile: Array) -> Axis:
        rows = span(self.first + tile * self.tile_rows, self.tile_rows, self.stop)
        return rearrange(rows, lambda x: x.reshape(-1, FOLDED_ROWS))


class _Operands(NamedTuple):
    """A tile of S₀, and the tokens' operands for its rows."""

    state: list[Array]  # One array for each slice of the columns.
    tokens: list[Token]


class _Probe(NamedTuple):
    """One token's entries of a `StateProbe`, in registers."""

    vector: list[Array]  # One array for each slice of the columns.
    weights: list[Array]


_GetProbe = Callable[[int], _Probe]  # It takes a token's number.


@dataclasses.dataclass(frozen=True)
class Drafts:
    """One program's work on one request. It does nothing for a request that is not live.

    Attributes:
        token: Loads token t's operands for a tile.
        save: Stores token t's output and update in some rows.
    """

    share: Share
    request: Array
    slots: Slots
    pool: Ref
    probes: StateProbes
    token: Callable[[Index, Tile], Token]
    save: Callable[[Index, Axis, Array, Array], None]

    @property
    def window(self) -> int:
        return int(self.probes.query.weights.shape[1])

    def run_unrolled(self) -> None:
        """Keeps each update in registers of its own, which suits a short window."""
        share, probes = self.share, self.probes

        def load_tile(i: Array) -> _Operands:
            rows = share.rows(i)
            state = self._load_state(rows)
            tokens = [self._row_operands(t, rows) for t in range(self.window)]
            return _Operands(state, tokens)

        key_probe = probes.key and self._probe_getter(probes.key, sees_own_update=False)
        query_probe = self._probe_getter(probes.query, sees_own_update=True)

        def run_tile(i: Array, tile: _Operands) -> _Operands:
            following = load_tile(i + 1)  # Its loads overlap this tile's arithmetic.
            for t, results in enumerate(_run_tokens(tile, key_probe, query_probe)):
                self.save(t, share.rows(i), *results)
            return following

        @pl.when(self.slots.live)
        def _() -> None:
            zero = jnp.int32(0)
            lax.fori_loop(zero, share.tiles, run_tile, load_tile(zero))

    def run_looped(self) -> None:
        """Keeps the updates as one more slice of the tile, with a column for each token.

        A probe's overlaps are that slice's vector, so one sum across the threads gives a read.
        """
        share, probes = self.share, self.probes
        entries, width = overlap_entries(self.window), len(share.slices[0].index)
        overlaps = _repeat(span(entries.start, width, entries.stop))

        def run_tile(i: Array) -> None:
            rows = share.rows(i)
            state = self._load_state(rows)

            def read(probe: StateProbe | None, t: Array, updates: Array) -> Array:
                assert probe is not None
                from_state = sum_of_products(state, self._load_vector(probe, t))
                weights = [self._load_weights(probe, t, entry) for entry in (0, overlaps)]
                return jnp.sum(sum_of_products([from_state, updates], weights), axis=-1)

            def run_token(t: Array, updates: Array) -> Array:
                token = self._row_operands(t, rows)
                update = token.update(lambda: read(probes.key, t, updates))
                updates = jnp.where(iota(width) == t, update[..., None], updates)
                self.save(t, rows, token.output(read(probes.query, t, updates)), update)
                return updates

            lax.fori_loop(jnp.int32(0), jnp.int32(self.window), run_token, jnp.zeros_like(state[0]))

        for_each(0, 1, jnp.where(self.slots.live, share.tiles, 0), run_tile)

    def _load_state(self, rows: Axis) -> list[Array]:
        source, head, resumes = self.slots.source, self.share.head, self.slots.resumes
        return [
            load_f32(self.pool, source, head, rows, x, where=resumes) for x in self.share.slices
        ]

    def _row_operands(self, t: Index, rows: Axis) -> Token:
        """Loads a token without the operands that go by column, for which the probes stand in."""
        token = self.token(t, (self.share.head, rows, self.share.slices[0]))
        return token._replace(query=None, key=None, decay=None)

    def _load_vector(self, probe: StateProbe, t: Index) -> list[Array]:
        shared_head = div(self.share.head, probe.weights.shape[2] // probe.vectors.shape[2])
        return [load(probe.vectors, self.request, t, shared_head, x) for x in self.share.repeated]

    def _load_weights(self, probe: StateProbe, t: Index, entries: int | Axis) -> Array:
        return load(probe.weights, self.request, t, self.share.head, entries)

    def _probe_getter(self, probe: StateProbe, *, sees_own_update: bool) -> _GetProbe:
        """Loads the probes now if they fit in registers, and otherwise at each use."""

        def load_probe(t: int) -> _Probe:
            vector = self._load_vector(probe, t)
            seen = overlap_entries(self.window)[: t + 1 if sees_own_update else t]
            return _Probe(vector, [self._load_weights(probe, t, entry) for entry in (0, *seen)])

        kinds = 1 if self.probes.key is None else 2
        if kinds * self.window * self.pool.shape[-1] > _HELD_COLUMNS:
            return load_probe
        held = [load_probe(t) for t in range(self.window)]
        return lambda t: held[t]


def _run_tokens(
    tile: _Operands, key_probe: _GetProbe | None, query_probe: _GetProbe
) -> list[tuple[Array, Array]]:
    """Returns each token's output and update in one tile's rows, by the formulas above."""
    outputs: list[Array] = []
    updates: list[Array] = []

    def read(get_probe: _GetProbe | None, t: int) -> Array:
        """Multiplies token t's key or query by the state after the updates so far."""
        assert get_probe is not None
        probe = get_probe(t)
        from_state = jnp.sum(sum_of_products(tile.state, probe.vector), axis=-1)
        return sum_of_products([from_state, *updates], probe.weights)

    for t, token in enumerate(tile.tokens):
        updates.append(token.update(functools.partial(read, key_probe, t)))
        outputs.append(token.output(read(query_probe, t)))
    return list(zip(outputs, updates, strict=True))


def _repeat(columns: Axis) -> Axis:
    return rearrange(columns, lambda x: jnp.broadcast_to(x, (FOLDED_ROWS, len(x))))
