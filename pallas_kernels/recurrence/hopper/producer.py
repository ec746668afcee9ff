"""The producer warp of the Hopper pipeline, which cuts units into stages and fetches them."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.schedule import first_tile
from pallas_kernels.common.indexing import cdiv, div, divide
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.gmem import claim
from pallas_kernels.recurrence.hopper.stages import (
    FROM_PIECES,
    FROM_REGISTERS,
    FROM_ZEROS,
    NO_TARGET,
    STOP,
    Fetch,
    Gmem,
    Recurrence,
    Smem,
    Stage,
)
from pallas_kernels.recurrence.split.pieces import Span, Ways, count_spans, find_span


def count_copies(recurrence: Recurrence) -> int:
    """Counts a stage's TMA copies: the family's, and the strips of values."""
    return recurrence.copies + recurrence.strips


class _Unit(NamedTuple):
    span: Span
    number: Array  # Within its request.
    source: Array  # That of its first stage.
    target: Array  # That of its last.


class StageProducer(NamedTuple):
    """Its methods take `sent`, the count of the program's stages so far, and return it updated."""

    recurrence: Recurrence
    smem: Smem
    gmem: Gmem
    program: Array
    programs: int

    def scan(self) -> None:
        """Sends the units of the pieces, and then of the requests that are whole."""
        batch, pieces = self.gmem.batch, self.gmem.split.pieces
        spans = count_spans(batch, pieces)

        def find_unit(order: Array, number: Array) -> _Unit:
            return self._open(find_span(batch, pieces, spans, order), number)

        sent = self._send_all(spans, find_unit)
        warp.zero_padding(batch, self.program, self.programs, self.gmem.y)
        self.smem.ring.drain(sent)

    def summarise(self, ways: Ways) -> None:
        """Sends the units of the pieces whose effects are needed."""
        pieces = self.gmem.split.pieces
        assert pieces is not None

        def find_unit(order: Array, number: Array) -> _Unit:
            span = pieces.summarised(self.gmem.batch, pieces.ranked(order), ways)
            return _Unit(span, number, jnp.int32(FROM_ZEROS), span.piece)

        self.smem.ring.drain(self._send_all(pieces.count, find_unit))

    def _send_all(self, spans: Array, find_unit: Callable[[Array, Array], _Unit]) -> Array:
        """Sends units until none is left to claim, and then stops the other roles."""

        def send_item(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            item, sent = carry
            sent = self._send_unit(find_unit(*divide(item, self._units)), sent)
            return claim(self.gmem.counter, item, self.programs), sent

        first = self.program, jnp.int32(0)
        _, sent = lax.while_loop(lambda carry: carry[0] < spans * self._units, send_item, first)
        self._stop(sent)
        return sent + 1

    @property
    def _units(self) -> int:
        """The units in a request."""
        return int(self.gmem.values.shape[1]) // (self.recurrence.strips * ROWS)

    def _open(self, span: Span, number: Array) -> _Unit:
        """Finds where a unit's state comes from and goes. A null request gets blank outputs."""
        gmem, strips = self.gmem, self.recurrence.strips
        request, start, end, piece = span
        slots, width = gmem.batch.slots(request), strips * ROWS
        blank = start, jnp.where(slots.live, start, end)
        warp.blank_rows(gmem.y, blank, number * width, width, nan=gmem.batch.failed(request))

        source = jnp.where(slots.resumes, slots.source, FROM_ZEROS)
        ends = (span.is_first if self.recurrence.backwards else span.is_last)(gmem.batch)
        return _Unit(
            span._replace(end=jnp.where(slots.live, end, start)),
            number,
            source=jnp.where(piece < 0, source, FROM_PIECES - piece),
            target=jnp.where(
                gmem.batch.unless_scratch(slots.target, ends), slots.target, NO_TARGET
            ),
        )

    def _send_unit(self, unit: _Unit, sent: Array) -> Array:
        send = self._send_backwards if self.recurrence.backwards else self._send_forwards
        return send(unit, sent)

    def _send_forwards(self, unit: _Unit, sent: Array) -> Array:
        """A stage ends at any checkpoint, so that the state can be stored there."""
        request, start, end, _ = unit.span
        pause, pause_target, stop = start, unit.target, end
        if self.gmem.batch.checkpoints:
            pause_target, row, saves = self.gmem.batch.checkpoint(request)
            pauses = saves & (start < row) & (row <= end)
            pause = jnp.where(pauses, row, start)
            # A stage has one target. So after a checkpoint at the very end comes one more stage,
            # with no tokens, which stores the final state.
            stop += (pauses & (row == end)).astype(jnp.int32)

        def send_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row, sent = carry
            limit = jnp.where(row < pause, pause, end)
            tokens = jnp.minimum(limit - row, ROWS)
            target_at_limit = jnp.where(row < pause, pause_target, unit.target)
            target = jnp.where(row + tokens < limit, NO_TARGET, target_at_limit)
            source = jnp.where(row == start, unit.source, FROM_REGISTERS)
            self._send(
                Stage(tokens, row, unit.number, source, target, self._block(unit, row)), sent
            )
            return row + jnp.maximum(tokens, 1), sent + 1

        _, sent = lax.while_loop(lambda carry: carry[0] < stop, send_next, (start, sent))
        return sent

    def _send_backwards(self, unit: _Unit, sent: Array) -> Array:
        _, start, end, _ = unit.span
        stages = cdiv(end - start, ROWS)

        def send_next(i: Array, _: None) -> None:
            row = start + (stages - 1 - i) * ROWS
            tokens = jnp.minimum(end - row, ROWS)
            source = jnp.where(i == 0, unit.source, FROM_REGISTERS)
            target = jnp.where(row == start, unit.target, NO_TARGET)
            stage = Stage(tokens, row, unit.number, source, target, self._block(unit, row))
            self._send(stage, sent + i)

        lax.fori_loop(jnp.int32(0), stages, send_next, None)
        return sent + stages

    def _block(self, unit: _Unit, row: Array) -> Array:
        if self.gmem.saved is None:
            return jnp.int32(0)
        origin, _ = self.gmem.batch.rows(unit.span.request)
        return first_tile(unit.span.request, origin, ROWS) + div(row - origin, ROWS)

    def _send(self, stage: Stage, number: Array) -> None:
        """Fills the ring's next slot with a stage's operands, its scalars and its description."""
        recurrence, smem, gmem = self.recurrence, self.smem, self.gmem
        store_scalars = recurrence.activate(gmem.inputs, stage)
        slot = smem.ring.reserve(number)
        values, own = smem.buffers(slot)

        parts = recurrence.fetches(gmem.inputs, own, stage.unit)
        column = stage.unit * (recurrence.strips * ROWS)
        for part in (*parts, Fetch(gmem.values, row=0, column=column, target=values)):
            rows = pl.ds(stage.row + part.row, part.target.shape[1])
            smem.ring.copy_strips(slot, part.array, (rows,), part.column, part.target)

        store_scalars(own)
        for i, field in enumerate(stage):
            smem.stages[slot, i] = field
        smem.ring.publish(slot)
        if gmem.sources is not None:
            self._prefetch_state(number)

    def _prefetch_state(self, number: Array) -> None:
        """Brings into L2 any state that the consumers will load for their next stage.

        They have just begun the oldest stage of the ring. Short requests queue several deep, and L2
        would drop their states if those came any sooner. The first two stages have waited for none.
        """
        smem, strips = self.smem, self.recurrence.strips
        following = number - smem.ring.size + 2
        stage = smem.stage(smem.ring.slot(jnp.where(following < 2, number, following)))

        @pl.when(((number < 2) | (following >= 2)) & (stage.source >= 0))
        def _() -> None:
            warp.prefetch(self.gmem.sources.at[stage.source, pl.ds(stage.unit * strips, strips)])

    def _stop(self, sent: Array) -> None:
        """Sends the stage that says stop. It has no copies, so the producer arrives for them."""
        slot = self.smem.ring.reserve(sent)
        self.smem.stages[slot, Stage._fields.index("tokens")] = jnp.int32(STOP)
        for _ in range(count_copies(self.recurrence) + 1):
            self.smem.ring.publish(slot)
