"""The Hopper prefill of any recurrence: three roles that hand stages on through a ring in smem.

A *unit* of work is 64 or 128 rows of one request's states, with their heads laid end to end. A
*stage* is up to 64 tokens of a unit. There is one persistent program for each SM, and each stage
passes through its three roles in turn:

  producer  One warp claims units, and fetches their stages with TMA. It also computes what is one
            number for each token, such as the decays.
  preparer  A warpgroup does the work on a stage that needs no state, such as the tokens' scores.
  consumer  A warpgroup holds 64 rows of the state in registers, and advances them. It leaves the
            outputs where the stage's values were, and then copies them to gmem.

    producer ── ring.full ──▶ preparer ── prepared ──▶ consumers ── ring.empty ──▶ producer

There are two consumers and one preparer; or, to spread few requests over more SMs, one consumer and
two preparers that take the stages in turn. A family supplies its maths as a `Recurrence`.
"""

import functools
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
from pallas_kernels.mosaic_lib.gmem import claim, copy_to_gmem
from pallas_kernels.mosaic_lib.launch import REGISTERS, Role, in_one_warp, launch
from pallas_kernels.mosaic_lib.operands import operand
from pallas_kernels.mosaic_lib.ring import Ring
from pallas_kernels.mosaic_lib.smem import load_matrix, zero_outside
from pallas_kernels.mosaic_lib.sync import proxy_fence, sync_warpgroup

PREFETCH_TOKENS = (
    2 * ROWS
)  # How many tokens ahead the producer prefetches each token's scalars into L2.
_COMPUTE_WARPGROUPS = 3  # The consumers and the preparers together.
_SHORT_TOKENS = 16  # The state of a request with at most so many tokens is not prefetched.

_FROM_ZEROS = -1  # As a stage's source: the state starts at zero.
_FROM_REGISTERS = -2  # As a stage's source: the state goes on from the previous stage.
_NO_TARGET = -1  # As a stage's target: the state is not stored.
_STOP = -1  # As a stage's tokens: there is no more work.


class Stage(NamedTuple):
    """What the producer tells the other roles about a stage, as int32 scalars."""

    tokens: Array  # How many it has, or `_STOP`.
    row: Array  # The packed row of its first token.
    unit: Array  # The unit's number within its request.
    source: Array  # The pool slot to load the state from, `_FROM_ZEROS` or `_FROM_REGISTERS`.
    target: Array  # The pool slot to store the state to afterwards, or `_NO_TARGET`.


class Fetch(NamedTuple):
    """An operand in smem, `target`, that is filled from `array[stage.row + row :, column:]`."""

    array: Ref
    row: int
    column: Array
    target: Ref


class Recurrence(Protocol):
    """A family's part in each role.

    In its methods, `inputs` are the family's arrays as refs in gmem, and `own` is the stage's slot
    of the family's `buffers`.
    """

    @property
    def name(self) -> str:
        """The kernel's name."""

    @property
    def consumers(self) -> int:
        """The number of consumers, from `count_consumers`."""

    @property
    def slots(self) -> int:
        """The number of stages that the ring holds."""

    @property
    def registers(self) -> tuple[int, int]:
        """The registers of a preparer's thread and of a consumer's. The producer gets the rest."""

    @property
    def gain(self) -> float:
        """The factor on the state while it is in registers."""

    @property
    def copies(self) -> int:
        """The number of strips in all of `fetches`, each of which is one TMA copy."""

    def buffers(self) -> Any:
        """Declares the family's smem: a named tuple of Nones and of buffers, indexed by slot."""

    def fetches(self, inputs: Any, own: Any, unit: Array) -> list[Fetch]:
        """Lists what a stage fetches, beside the values."""

    def activate(self, inputs: Any, stage: Stage) -> Callable[[Any], None]:
        """Computes each token's scalars in the producer's warp, before the stage has a slot.

        It returns a function that stores them into `own`.
        """

    def prepare(self, own: Any, stage: Stage) -> None:
        """Does the work that needs no state, in a preparer, and leaves the results in `own`."""

    def advance(self, own: Any, values: Ref, half: Array, tokens: Array, state: Array) -> Array:
        """Returns the state after the stage's `tokens`, in consumer number `half`.

        `values` is that consumer's strip of the stage's values, and must take the outputs.
        """


class _StageBuffers(NamedTuple):
    values: Ref  # An operand with a strip for each consumer.
    own: Any  # The family's `buffers`.


class _Smem(NamedTuple):
    ring: Ring  # Its buffers are `_StageBuffers`.
    prepared: Ref  # For each slot, the mbarrier on which the preparers arrive.
    stages: Ref  # For each slot, the fields of its `Stage`.

    def buffers(self, slot: Array) -> _StageBuffers:
        values, own = self.ring.buffers
        return _StageBuffers(
            values=values.at[slot], own=own._make(None if x is None else x.at[slot] for x in own)
        )

    def stage(self, slot: Array) -> Stage:
        return Stage._make(self.stages[slot, i] for i in range(len(Stage._fields)))


class _Gmem(NamedTuple):
    """The kernel's refs in gmem."""

    inputs: Any
    values: Ref  # [tokens, heads · rows]
    batch: Batch
    y: Ref  # It has the shape of `values`.
    pool: Ref  # [slots, heads · rows / 64, 64, columns]
    counter: Ref  # Its first element counts the units that have been claimed.


def count_consumers(values: Array, batch: Batch, shared_rows: int) -> int:
    """Chooses two consumers if they can share a stage, and if that leaves enough units.

    `shared_rows` is how many consecutive rows of the states have the same keys and queries.
    """
    strips = batch.requests * (values.size // len(values)) // ROWS
    can_share = shared_rows % (2 * ROWS) == 0
    return 2 if can_share and strips > current_device().sm_count else 1


def scan(
    recurrence: Recurrence, inputs: Any, values: Array, pool: Array, batch: Batch
) -> tuple[Array, Array]:
    """Runs a recurrence over a ragged batch. Returns the outputs and the updated pool.

    Args:
        recurrence: The family's part in each role.
        inputs: A pytree of the arrays that `recurrence` reads.
        values: `[tokens, heads, rows]`, in bfloat16. The outputs take its shape and dtype.
        pool: The states, `[slots, heads, rows, columns]`.
        batch: Each request's token rows and slots.
    """
    programs = current_device().sm_count
    slots, consumers = recurrence.slots, recurrence.consumers
    preparers = _COMPUTE_WARPGROUPS - consumers
    preparer_registers, consumer_registers = recurrence.registers
    spare_registers = REGISTERS - consumers * consumer_registers - preparers * preparer_registers

    def producer(program: Array, _: Array, smem: _Smem, **refs: Any) -> None:
        in_one_warp(lambda: _produce(recurrence, smem, _Gmem(**refs), program, programs))

    def preparer(_: Array, number: Array, smem: _Smem, **__: Any) -> None:
        _prepare(recurrence, smem, number)

    def consumer(_: Array, half: Array, smem: _Smem, **refs: Any) -> None:
        _consume(recurrence, smem, _Gmem(**refs), half)

    flat_values = values.reshape(len(values), -1)
    buffers = _StageBuffers(
        values=operand(slots, (ROWS,), consumers * ROWS, values.dtype), own=recurrence.buffers()
    )
    results = launch(
        [
            Role(consumer, warpgroups=consumers, registers=consumer_registers),
            Role(preparer, warpgroups=preparers, registers=preparer_registers),
            Role(producer, warpgroups=1, registers=spare_registers),
        ],
        name=recurrence.name,
        inputs={"inputs": inputs, "values": flat_values, "batch": batch},
        outputs={
            "y": jax.ShapeDtypeStruct(flat_values.shape, values.dtype),
            "pool": pool.reshape(len(pool), -1, ROWS, pool.shape[-1]),
            "counter": jnp.zeros(4, jnp.int32),
        },
        smem=_Smem(
            ring=Ring.of(buffers, slots, copies=_count_copies(recurrence), readers=consumers),
            prepared=plgpu.Barrier(num_arrivals=preparers, num_barriers=slots),
            stages=plgpu.SMEM((slots, len(Stage._fields)), jnp.int32),
        ),
        programs=programs,
    )
    return results["y"].reshape(values.shape), results["pool"].reshape(pool.shape)


def _count_copies(recurrence: Recurrence) -> int:
    """Counts a stage's TMA copies: the family's, and a strip of values for each consumer."""
    return recurrence.copies + recurrence.consumers


def _produce(
    recurrence: Recurrence, smem: _Smem, gmem: _Gmem, program: Array, programs: int
) -> None:
    """The producer sends units until none is left to claim, and then stops the other roles."""
    units = gmem.y.shape[1] // (recurrence.consumers * ROWS)  # In each request.
    requests = gmem.batch.count

    def has_work(carry: tuple[Array, Array]) -> Array:
        item, _sent = carry
        return item < requests * units

    def send_item(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        item, sent = carry
        order, unit = divide(item, units)
        request = requests - 1 - order  # Schedulers put the long requests last; start with those.
        sent = _send_unit(recurrence, smem, gmem, request, unit, sent)
        return claim(gmem.counter, item, programs), sent

    _, sent = lax.while_loop(has_work, send_item, (program, jnp.int32(0)))

    # A slot's mbarrier expects an arrival from each TMA copy, and one from the producer. The stage
    # that says stop has no copies, so the producer makes all of those arrivals.
    slot = smem.ring.reserve(sent)
    smem.stages[slot, Stage._fields.index("tokens")] = jnp.int32(_STOP)
    for _ in range(_count_copies(recurrence) + 1):
        smem.ring.publish(slot)

    warp.zero_padding(gmem.batch, program, programs, gmem.y)
    smem.ring.drain(sent + 1)


def _send_unit(
    recurrence: Recurrence, smem: _Smem, gmem: _Gmem, request: Array, unit: Array, sent: Array
) -> Array:
    """Cuts one unit into stages and sends them. Returns `sent`, the count of stages, updated."""
    batch, consumers = gmem.batch, recurrence.consumers
    unit_rows = consumers * ROWS
    start, end = batch.rows(request)
    slots = batch.slots(request)

    # A null request gets no stages, and blank outputs.
    blank = start, jnp.where(slots.live, start, end)
    warp.blank_rows(gmem.y, blank, unit * unit_rows, unit_rows, nan=batch.failed(request))

    # Short requests queue several deep, and L2 would drop their states before they are read.
    state = gmem.pool.at[slots.source, pl.ds(unit * consumers, consumers)]
    pl.when(slots.resumes & (end - start > _SHORT_TOKENS))(lambda: warp.prefetch(state))
    first_source = jnp.where(slots.resumes, slots.source, _FROM_ZEROS)

    # A stage ends at the checkpoint, so that the state can be stored there.
    checkpoint_row, checkpoint_slot = start, slots.target
    if batch.checkpoints:
        checkpoint = batch.checkpoint(request)
        checkpoint_row = jnp.where(checkpoint.saves, checkpoint.row, start)
        checkpoint_slot = checkpoint.slot
    # A stage has one target. So after a checkpoint at the request's end comes one more stage, with
    # no tokens, which stores the final state.
    stop = jnp.where(slots.live, end + (checkpoint_row == end).astype(jnp.int32), start)

    def has_rows(carry: tuple[Array, Array]) -> Array:
        row, _sent = carry
        return row < stop

    def send_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row, sent = carry
        before_checkpoint = row < checkpoint_row
        limit = jnp.where(before_checkpoint, checkpoint_row, end)
        tokens = jnp.minimum(limit - row, ROWS)
        goes_on = row + tokens < limit
        slot_at_limit = jnp.where(before_checkpoint, checkpoint_slot, slots.target)
        target = jnp.where(goes_on, _NO_TARGET, slot_at_limit)
        source = jnp.where(row == start, first_source, _FROM_REGISTERS)
        stage = Stage(tokens=tokens, row=row, unit=unit, source=source, target=target)
        _send_stage(recurrence, smem, gmem, stage, sent)
        return row + jnp.maximum(tokens, 1), sent + 1

    _, sent = lax.while_loop(has_rows, send_next, (start, sent))
    return sent


def _send_stage(
    recurrence: Recurrence, smem: _Smem, gmem: _Gmem, stage: Stage, number: Array
) -> None:
    """Fills the ring's next slot with a stage's operands, its scalars and its description."""
    store_scalars = recurrence.activate(gmem.inputs, stage)
    slot = smem.ring.reserve(number)
    values, own = smem.buffers(slot)

    parts = recurrence.fetches(gmem.inputs, own, stage.unit)
    column = stage.unit * (recurrence.consumers * ROWS)
    for part in (*parts, Fetch(gmem.values, row=0, column=column, target=values)):
        rows = pl.ds(stage.row + part.row, part.target.shape[1])
        smem.ring.copy_strips(slot, part.array, (rows,), part.column, part.target)

    store_scalars(own)
    for i, field in enumerate(stage):
        smem.stages[slot, i] = field
    smem.ring.publish(slot)


class _Turn(NamedTuple):
    """What a preparer carries from one stage to the next."""

    slot: Array
    tokens: Array
    waits: Array  # With two preparers, 0 if the stage is this one's, and 1 if it is the other's.


def _prepare(recurrence: Recurrence, smem: _Smem, preparer: Array) -> None:
    """A preparer waits for each stage to arrive, prepares it, and passes it to the consumers.

    Each of two preparers waits and arrives on the other's stages too, so that it misses no phase of
    the mbarriers.
    """
    is_alone = recurrence.consumers == 2

    def wait_for(number: Array) -> tuple[Array, Array]:
        slot = smem.ring.slot(number)
        smem.ring.wait(slot)
        return slot, smem.stage(slot).tokens

    def run_stage(turn: _Turn) -> _Turn:
        @pl.when(is_alone or turn.waits == 0)
        def _() -> None:
            values, own = smem.buffers(turn.slot)
            # TMA fetched 64 rows, and those past the stage's tokens are not its own.
            pl.when(turn.tokens < ROWS)(lambda: zero_outside((values, 0, turn.tokens)))
            recurrence.prepare(own, smem.stage(turn.slot))
            proxy_fence()

        plgpu.barrier_arrive(smem.prepared.at[turn.slot])
        return _Turn(*wait_for(turn.slot + 1), waits=1 - turn.waits)

    first = _Turn(*wait_for(jnp.int32(0)), waits=preparer)
    last = lax.while_loop(lambda turn: turn.tokens >= 0, run_stage, first)
    plgpu.barrier_arrive(smem.prepared.at[last.slot])  # The consumers must see `_STOP` too.


class _Progress(NamedTuple):
    """What a consumer carries from one stage to the next."""

    slot: Array
    tokens: Array
    state: Array  # A float32 tile, times the recurrence's gain.


def _consume(recurrence: Recurrence, smem: _Smem, gmem: _Gmem, half: Array) -> None:
    """A consumer advances its 64 rows of the state through each prepared stage."""
    width = gmem.pool.shape[-1]

    def wait_for(number: Array) -> tuple[Array, Array]:
        slot = smem.ring.slot(number)
        plgpu.barrier_wait(smem.prepared.at[slot])
        return slot, smem.stage(slot).tokens

    def strip_number(stage: Stage) -> Array:
        """Returns which 64 of a request's rows this consumer has."""
        return stage.unit * recurrence.consumers + half

    def initial_state(stage: Stage) -> Array:
        def load_state() -> Array:
            return load_matrix(gmem.pool.at[stage.source, strip_number(stage)]).astype(jnp.float32)

        state = lax.cond(stage.source == _FROM_ZEROS, lambda: filled(0, width), load_state)
        return jnp.asarray(state * recurrence.gain)

    def run_stage(progress: _Progress) -> _Progress:
        slot = progress.slot
        stage = smem.stage(slot)
        values, own = smem.buffers(slot)

        begin = functools.partial(initial_state, stage)
        state = lax.cond(stage.source == _FROM_REGISTERS, lambda: progress.state, begin)
        state = recurrence.advance(own, values.at[half], half, stage.tokens, state)

        stage = smem.stage(slot)  # Reading it again frees its registers during `advance`.
        sync_warpgroup()  # Each warp copies outputs that the others have stored.
        column = strip_number(stage) * ROWS
        copy_to_gmem(values.at[half], gmem.y, stage.row, column, stage.tokens)
        smem.ring.release(slot)

        @pl.when(stage.target >= 0)
        def _() -> None:
            stored = (state * (1 / recurrence.gain)).astype(gmem.pool.dtype)
            gmem.pool.at[stage.target, strip_number(stage)][...] = stored

        return _Progress(*wait_for(slot + 1), state=state)

    first = _Progress(*wait_for(jnp.int32(0)), state=filled(0, width))
    last = lax.while_loop(lambda progress: progress.tokens >= 0, run_stage, first)
    smem.ring.release(last.slot)
