"""Applies the pieces' effects in turn, to find the state with which a scan enters each piece.

Rows of a state are independent, so a program takes a few rows of one head through all the pieces.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import divide, iota, tile_size
from pallas_kernels.common.maths import dot, exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.split.pieces import BOTH_WAYS, Pieces, Span, Ways
from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, load_f32, store

_ZEROS, _GOES_ON = -1, -2
_PART_COLUMNS = 128  # A larger square of a transition would not fit in smem.


class Effects(NamedTuple):
    """Each piece's S ↦ S·Φ + Z, in float32. Where Φ is a scalar, it is kept as its log₂."""

    states: Ref  # Z, as [pieces, heads, rows, columns].
    transitions: Ref  # Φ, as [pieces, heads, columns, columns] or as [pieces, heads].

    @classmethod
    def of(
        cls, pieces: Pieces, pool: Array, *, is_scalar: bool, ways: Ways = BOTH_WAYS
    ) -> "Effects":
        """Returns the shapes to allocate. Only a scan that goes backwards needs the last Φ."""
        _, heads, rows, columns = pool.shape
        transition = () if is_scalar else (columns, columns)
        shapes = (
            (pieces.most, heads, rows, columns),
            (pieces.most - (not ways.backwards), heads, *transition),
        )
        return cls(*(jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes))


class Split(NamedTuple):
    """What a scan needs to run the pieces side by side. Both are None if no request can be cut.

    A request's first piece also starts from `entering`, since the last may overwrite their slot.
    """

    pieces: Pieces | None = None
    entering: Ref = None  # [pieces, heads, rows, columns], in float32.

    def load_state(self, batch: Batch, own: Span, pool: Ref, tile: Tile) -> Array:
        """Loads a tile of the state with which a Triton kernel starts a span."""
        slots = batch.slots(own.request)
        if self.pieces is None:
            return load_f32(pool, slots.source, *tile, where=slots.resumes)
        whole = load_f32(pool, slots.source, *tile, where=slots.resumes & (own.piece < 0))
        return whole + load(self.entering, jnp.maximum(own.piece, 0), *tile, where=own.piece >= 0)


def join(
    effects: Effects,
    pool: Array,
    batch: Batch,
    pieces: Pieces,
    *,
    backwards: bool = False,
    wide: bool = False,
) -> Split:
    """Starts from each cut request's slot of `pool`. The results take the place of the Z's.

    `backwards` takes cotangents from a request's last piece to its first, by D ↦ D·Φᵀ + Z. Unless
    `wide`, the products keep 16 bits, which is far more than the scans that follow do.
    """
    _, heads, rows, columns = pool.shape
    multiply = dot if wide else _dot_in_halves
    is_scalar = effects.transitions.ndim == 2
    width = tile_size(columns, 16, _PART_COLUMNS)
    height = 16 if heads * rows <= 16 * current_device().sm_count else 32
    blocks = pl.cdiv(rows, height)

    def kernel(
        program: Array, transitions: Ref, pool: Ref, batch: Batch, pieces: Pieces, states: Ref
    ) -> None:
        head, number = divide(program, blocks)
        dims = block(number, height, rows)
        parts = [block(i, width, columns) for i in range(pl.cdiv(columns, width))]
        count = pieces.count

        numbers = iota(tile_size(pieces.most))

        def piece_at(turn: Array) -> Array:
            return jnp.clip(count - 1 - turn if backwards else turn, 0, pieces.most - 1)

        def find_sources() -> Array:
            """Returns each turn's slot, `_ZEROS` or `_GOES_ON`. One by one, that would be slow."""
            own = pieces.span(piece_at(numbers))
            begins, slots = (
                (own.is_last if backwards else own.is_first)(batch),
                batch.slots(own.request),
            )
            return jnp.where(begins, jnp.where(slots.resumes, slots.source, _ZEROS), _GOES_ON)

        def fetch(turn: Array, sources: Array) -> tuple[Array, list[tuple[Array, Array]]]:
            """Returns whether a request begins; and its state, or else the last piece's Z."""
            source = jnp.sum(jnp.where(numbers == turn, sources, 0), dtype=jnp.int32)
            source = jnp.where(turn < count, source, _ZEROS)
            return source != _GOES_ON, [
                (
                    load(pool, jnp.maximum(source, 0), head, dims, x, where=source >= 0),
                    load(states, piece_at(turn - 1), head, dims, x, where=source == _GOES_ON),
                )
                for x in parts
            ]

        def carried(state: list[Array], piece: Array, part: Axis) -> Array:
            """Returns one part of S·Φ."""
            total = jnp.zeros_like(state[0])
            for x, own in zip(state, parts, strict=True):
                if backwards:
                    total += multiply(x, load(transitions, piece, head, part, own).T)
                else:
                    total += multiply(x, load(transitions, piece, head, own, part))
            return total

        def step(sources: Array, turn: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, begins, added = carry
            following = fetch(turn + 1, sources)  # It reads the Z that this turn overwrites.
            last = piece_at(turn - 1)
            if is_scalar:
                state = [exp2(transitions[last, head]) * x for x in state]
            else:
                state = [carried(state, last, part) for part in parts]
            state = [
                jnp.where(begins, first.astype(jnp.float32), x + z)
                for x, (first, z) in zip(state, added, strict=True)
            ]
            states.finish_reads()
            for x, part in zip(state, parts, strict=True):
                store(states, piece_at(turn), head, dims, part, value=x)
            return state, *following

        @pl.when(count > 0)
        def _() -> None:
            zeros = [jnp.zeros((height, width), jnp.float32) for _ in parts]
            sources = find_sources()
            start = zeros, *fetch(jnp.int32(0), sources)
            lax.fori_loop(jnp.int32(0), count, functools.partial(step, sources), start)

    results = launch(
        kernel,
        name="join_pieces",
        inputs={"transitions": effects.transitions, "pool": pool, "batch": batch, "pieces": pieces},
        outputs={"states": effects.states},
        programs=heads * blocks,
        warps=4 if is_scalar else 8,
        stages=1 if columns > width else 2,
    )
    return Split(pieces, results["states"])


def _dot_in_halves(a: Array, b: Array) -> Array:
    """a·b from two bfloat16 parts of each. Those are cut from the bits, as conversions are slow."""

    def top_half(bits: Array) -> Array:
        return lax.bitcast_convert_type((bits >> 16).astype(jnp.int16), jnp.bfloat16)

    def halves(x: Array) -> tuple[Array, Array]:
        high = lax.bitcast_convert_type(x, jnp.int32) & -(1 << 16)
        low = x - lax.bitcast_convert_type(high, jnp.float32)
        return top_half(high), top_half(lax.bitcast_convert_type(low, jnp.int32))

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return dot(a_low, b_high) + dot(a_high, b_low) + dot(a_high, b_high)
