"""The three roles of a scan, which hand each stage of 64 tokens on through shared memory.

A *unit* is 64 or 128 rows of a request's states, with their heads laid end to end. One warp claims
units, and fetches their stages. A preparer does the work on a stage that needs no state. Consumers
hold 64 rows each, advance them, and leave their outputs where the stage's values were.

There are two consumers and a preparer; or, to spread few requests over more SMs, one consumer
and two preparers that take the stages in turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import divide
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.fragments import ROWS, filled
from pallas_kernels.mosaic_lib.gmem import claim, copy_to_global
from pallas_kernels.mosaic_lib.launch import REGISTERS, Role, in_one_warp, launch
from pallas_kernels.mosaic_lib.operands import operand
from pallas_kernels.mosaic_lib.ring import Ring
from pallas_kernels.mosaic_lib.smem import load_matrix, zero_outside
from pallas_kernels.mosaic_lib.sync import proxy_fence, sync_warpgroup

AHEAD = 2 * ROWS
_WORKERS = 3  # Warpgroups, beside the producer's.
_SHORT = 16
_ZEROS, _GO_ON = -1, -2


class Stage(NamedTuple):
    tokens: Array  # −1 ends the kernel.
    row: Array
    unit: Array
    source: Array  # The slot that the state comes from first; or `_ZEROS`, or `_GO_ON`.
    target: Array  # The slot that it goes to afterwards, or −1.


class Fetch(NamedTuple):
    """An operand that a stage fills from `array[its first row + row :, column:]`."""

    array: Ref
    row: int
    column: Array
    target: Ref


class Recurrence(Protocol):
    """A family's part in each role. `inputs` are refs, and `own` is one slot of its buffers."""

    @property
    def name(self) -> str: ...

    @property
    def consumers(self) -> int: ...

    @property
    def slots(self) -> int: ...

    @property
    def registers(self) -> tuple[int, int]:
        """For `prepare`, and for `advance`."""

    @property
    def gain(self) -> float:
        """The factor on the state while it is in registers."""

    @property
    def copies(self) -> int:
        """The strips that `parts` lists."""

    def buffers(self) -> Any:
        """A named tuple."""

    def parts(self, inputs: Any, own: Any, unit: Array) -> list[Fetch]:
        """What a stage fetches, beside the values."""

    def activate(self, inputs: Any, stage: Stage) -> Callable[[Any], None]:
        """In the producer's warp: what is one number for each token. The result stores it."""

    def prepare(self, own: Any, stage: Stage) -> None: ...

    def advance(self, own: Any, values: Ref, half: Array, tokens: Array, state: Array) -> Array: ...


class _Smem(NamedTuple):
    ring: Ring  # The values, and the family's own buffers.
    prepared: Ref
    notes: Ref

    def at(self, slot: Array) -> Any:
        values, own = self.ring.buffers
        return values.at[slot], own._make(None if x is None else x.at[slot] for x in own)

    def stage(self, slot: Array) -> Stage:
        return Stage._make(self.notes[slot, i] for i in range(len(Stage._fields)))


def count_consumers(values: Array, batch: Batch, shared_rows: int) -> int:
    """Two consumers share a stage's other operands, which so many rows of the states have."""
    strips = batch.requests * (values.size // len(values)) // ROWS
    return 1 if shared_rows % (2 * ROWS) or strips <= current_device().sm_count else 2


def scan(
    recurrence: Recurrence, inputs: Any, values: Array, pool: Array, batch: Batch
) -> tuple[Array, Array]:
    tokens, programs = len(values), current_device().sm_count
    rows = values.reshape(tokens, -1)

    def producer(program: Array, _: Array, smem: _Smem, **refs: Any) -> None:
        in_one_warp(lambda: _produce(recurrence, smem, program, programs, **refs))

    def preparer(_: Array, number: Array, smem: _Smem, **__: Any) -> None:
        _prepare(recurrence, smem, number)

    def consumer(_: Array, half: Array, smem: _Smem, y: Ref, pool: Ref, **__: Any) -> None:
        _consume(recurrence, smem, half, y, pool)

    slots, consumers = recurrence.slots, recurrence.consumers
    buffers = operand(slots, (ROWS,), consumers * ROWS, values.dtype), recurrence.buffers()
    workers = (
        Role(consumer, consumers, recurrence.registers[1]),
        Role(preparer, _WORKERS - consumers, recurrence.registers[0]),
    )
    results = launch(
        [*workers, Role(producer, 1, REGISTERS - sum(x.warpgroups * x.registers for x in workers))],
        name=recurrence.name,
        inputs={"inputs": inputs, "values": rows, "batch": batch},
        outputs={
            "y": jax.ShapeDtypeStruct(rows.shape, rows.dtype),
            "pool": pool.reshape(len(pool), -1, ROWS, pool.shape[-1]),
            "counter": jnp.zeros(4, jnp.int32),
        },
        smem=_Smem(
            Ring.of(buffers, slots, recurrence.copies + consumers, consumers),
            plgpu.Barrier(num_arrivals=_WORKERS - consumers, num_barriers=slots),
            plgpu.SMEM((slots, len(Stage._fields)), jnp.int32),
        ),
        programs=programs,
    )
    return results["y"].reshape(values.shape), results["pool"].reshape(pool.shape)


def _produce(
    recurrence: Recurrence,
    smem: _Smem,
    program: Array,
    programs: int,
    *,
    inputs: Any,
    values: Ref,
    batch: Batch,
    y: Ref,
    pool: Ref,
    counter: Ref,
) -> None:
    consumers, size = recurrence.consumers, recurrence.consumers * ROWS
    ring, units, requests = smem.ring, y.shape[1] // size, batch.count

    def send(number: Array, stage: Stage) -> None:
        store_vectors = recurrence.activate(inputs, stage)
        slot = ring.reserve(number)
        room, own = smem.at(slot)
        parts = recurrence.parts(inputs, own, stage.unit)
        for array, row, column, target in (*parts, Fetch(values, 0, stage.unit * size, room)):
            ring.copy_strips(
                slot, array, (pl.ds(stage.row + row, target.shape[1]),), column, target
            )
        store_vectors(own)
        for i, value in enumerate(stage):
            smem.notes[slot, i] = value
        ring.publish(slot)

    def run(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        item, sent = carry
        order, unit = divide(item, units)
        request = requests - 1 - order  # Schedulers put the long requests last.
        (start, end), slots = batch.rows(request), batch.slots(request)
        unserved = start, jnp.where(slots.live, start, end)
        warp.blank_rows(y, unserved, unit * size, size, nan=batch.failed(request))
        state = pool.at[slots.source, pl.ds(unit * consumers, consumers)]
        # Short requests queue several deep, and L2 would drop their states before they are read.
        pl.when(slots.resumes & (end - start > _SHORT))(lambda: warp.prefetch(state))
        source, pause, saved = jnp.where(slots.resumes, slots.source, _ZEROS), start, slots.target
        if batch.checkpoints:
            checkpoint = batch.checkpoint(request)
            pause, saved = jnp.where(checkpoint.saves, checkpoint.row, start), checkpoint.slot
        # A checkpoint at the request's end takes a stage of its own, with no tokens to advance.
        stop = jnp.where(slots.live, end + (pause == end).astype(jnp.int32), start)

        def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row, sent = carry
            early = row < pause
            limit = jnp.where(early, pause, end)
            tokens = jnp.minimum(limit - row, ROWS)
            target = jnp.where(row + tokens < limit, -1, jnp.where(early, saved, slots.target))
            send(sent, Stage(tokens, row, unit, jnp.where(row == start, source, _GO_ON), target))
            return row + jnp.maximum(tokens, 1), sent + 1

        _, sent = lax.while_loop(lambda carry: carry[0] < stop, step, (start, sent))
        return claim(counter, item, programs), sent

    _, sent = lax.while_loop(lambda c: c[0] < requests * units, run, (program, jnp.int32(0)))
    last = ring.reserve(sent)
    smem.notes[last, 0] = jnp.int32(-1)
    for _ in range(recurrence.copies + consumers + 1):
        ring.publish(last)

    warp.zero_padding(batch, program, programs, y)
    ring.drain(sent + 1)


def _prepare(recurrence: Recurrence, smem: _Smem, preparer: Array) -> None:
    """A preparer waits and arrives on the other's stages too, so that it misses no phase."""

    def arrived(number: Array) -> tuple[Array, Array]:
        slot = smem.ring.slot(number)
        smem.ring.wait(slot)
        return slot, smem.stage(slot).tokens

    def run(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        slot, tokens, turn = carry

        @pl.when(recurrence.consumers == 2 or turn == 0)
        def _() -> None:
            values, own = smem.at(slot)
            pl.when(tokens < ROWS)(lambda: zero_outside((values, 0, tokens)))
            recurrence.prepare(own, smem.stage(slot))
            proxy_fence()

        plgpu.barrier_arrive(smem.prepared.at[slot])
        return *arrived(slot + 1), 1 - turn

    start = (*arrived(jnp.int32(0)), preparer)
    slot, _, _ = lax.while_loop(lambda carry: carry[1] >= 0, run, start)
    plgpu.barrier_arrive(smem.prepared.at[slot])


def _consume(recurrence: Recurrence, smem: _Smem, half: Array, y: Ref, pool: Ref) -> None:
    width = pool.shape[-1]

    def arrived(number: Array) -> tuple[Array, Array]:
        slot = smem.ring.slot(number)
        plgpu.barrier_wait(smem.prepared.at[slot])
        return slot, smem.stage(slot).tokens

    def in_pool(slot: Array, stage: Stage) -> Ref:
        return pool.at[slot, stage.unit * recurrence.consumers + half]

    def run(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        slot, state = carry[0], carry[2]
        stage, (values, own) = smem.stage(slot), smem.at(slot)

        def begin() -> Array:
            def read() -> Array:
                return load_matrix(in_pool(stage.source, stage)).astype(jnp.float32)

            first = lax.cond(stage.source == _ZEROS, lambda: filled(0, width), read)
            return first * recurrence.gain

        state = lax.cond(stage.source == _GO_ON, lambda: state, begin)
        state = recurrence.advance(own, values.at[half], half, stage.tokens, state)

        stage = smem.stage(slot)
        sync_warpgroup()
        column = (stage.unit * recurrence.consumers + half) * ROWS
        copy_to_global(values.at[half], y, stage.row, column, stage.tokens)
        smem.ring.release(slot)

        @pl.when(stage.target >= 0)
        def _() -> None:
            in_pool(stage.target, stage)[...] = (state * (1 / recurrence.gain)).astype(pool.dtype)

        return *arrived(slot + 1), state

    start = (*arrived(jnp.int32(0)), filled(0, width))
    smem.ring.release(lax.while_loop(lambda carry: carry[1] >= 0, run, start)[0])
