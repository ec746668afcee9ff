"""Applies the pieces' effects in turn, to find the state with which a scan enters each piece.

Rows of a state are independent, so a program takes a few rows of one head through all the pieces.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import divide, tile_size
from pallas_kernels.common.maths import dot, exp2
from pallas_kernels.common.tracing import Ref
from pallas_kernels.recurrence.split.pieces import Pieces, Span
from pallas_kernels.recurrence.state_grid import Tile
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, load, load_f32, store

_PART_COLUMNS = 128  # A larger square of a transition would not fit in smem.


class Effects(NamedTuple):
    """Each piece's S ↦ S·Φ + Z, in float32. Where Φ is a scalar, it is kept as its log₂."""

    states: Ref  # Z, as [pieces, heads, rows, columns].
    transitions: Ref  # Φ, as [pieces, heads, columns, columns] or as [pieces, heads].

    @classmethod
    def of(cls, pieces: Pieces, pool: Array, *, is_scalar: bool) -> "Effects":
        """Returns the shapes to allocate."""
        _, heads, rows, columns = pool.shape
        sizes = (rows, columns), () if is_scalar else (columns, columns)
        return cls(*(jax.ShapeDtypeStruct((pieces.most, heads, *x), jnp.float32) for x in sizes))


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
    effects: Effects, pool: Array, batch: Batch, pieces: Pieces, *, backwards: bool = False
) -> Split:
    """Starts from each cut request's slot of `pool`. The results take the place of the Z's.

    `backwards` takes cotangents from a request's last piece to its first, by D ↦ D·Φᵀ + Z.
    """
    _, heads, rows, columns = pool.shape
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

        def piece_at(turn: Array) -> Array:
            return jnp.clip(count - 1 - turn if backwards else turn, 0, pieces.most - 1)

        def fetch(turn: Array) -> tuple[Array, list[Array]]:
            """Loads all that is added before a turn's piece: its slot, or the last piece's Z."""
            own = pieces.span(piece_at(turn))
            begins = own.is_last(batch) if backwards else own.is_first(batch)
            slots, exists = batch.slots(own.request), turn < count
            return begins, [
                load_f32(pool, slots.source, head, dims, x, where=exists & begins & slots.resumes)
                + load(states, piece_at(turn - 1), head, dims, x, where=exists & ~begins)
                for x in parts
            ]

        def carried(state: list[Array], piece: Array, part: Axis) -> Array:
            """Returns one part of S·Φ."""
            total = jnp.zeros_like(state[0])
            for x, own in zip(state, parts, strict=True):
                if backwards:
                    total += dot(x, load(transitions, piece, head, part, own).T)
                else:
                    total += dot(x, load(transitions, piece, head, own, part))
            return total

        def step(
            turn: Array, carry: tuple[list[Array], Array, list[Array]]
        ) -> tuple[list[Array], Array, list[Array]]:
            state, begins, added = carry
            following = fetch(turn + 1)  # It reads the Z that this turn overwrites.
            last = piece_at(turn - 1)
            if is_scalar:
                state = [exp2(transitions[last, head]) * x for x in state]
            else:
                state = [carried(state, last, part) for part in parts]
            state = [jnp.where(begins, 0, x) + z for x, z in zip(state, added, strict=True)]
            states.finish_reads()
            for x, part in zip(state, parts, strict=True):
                store(states, piece_at(turn), head, dims, part, value=x)
            return state, *following

        @pl.when(count > 0)
        def _() -> None:
            zeros = [jnp.zeros((height, width), jnp.float32) for _ in parts]
            lax.fori_loop(jnp.int32(0), count, step, (zeros, *fetch(jnp.int32(0))))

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
