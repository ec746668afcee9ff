"""The Hopper scan of any recurrence: roles that hand stages on through a ring in smem.

A *unit* of work is 64 or 128 rows of the states of one request, or of one piece of it, with their
heads laid end to end. A *stage* is up to 64 tokens of a unit. There is one persistent program for
each SM, and each stage passes through its roles in turn:

  producer  One warp claims units, and fetches their stages with TMA. It also computes what is one
            number for each token, such as the decays.
  converter Optionally, the other three warps of that warpgroup first do the work on single
            elements, in place. That needs few registers, and spares the preparer.
  preparer  A warpgroup does the work on a stage that needs no state, such as the tokens' scores.
  consumer  A warpgroup holds 64 rows of the state in registers, and advances them. It leaves the
            outputs where the stage's values were, and then copies them to gmem.

    producer ─ ring.full ─▶ converters ─ converted ─▶ preparer ─ prepared ─▶ consumers

There are two consumers and one preparer; or, to spread few requests over more SMs, one consumer and
two preparers that take the stages in turn. A family supplies its maths as a `Recurrence`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.launch import REGISTERS, Role, in_one_warp, launch
from pallas_kernels.mosaic_lib.operands import operand
from pallas_kernels.mosaic_lib.ring import Ring
from pallas_kernels.recurrence.hopper import roles
from pallas_kernels.recurrence.hopper.producer import StageProducer, count_copies
from pallas_kernels.recurrence.hopper.stages import (
    CONVERTERS,
    Gmem,
    Recurrence,
    Smem,
    Stage,
    StageBuffers,
    Summary,
)
from pallas_kernels.recurrence.split.join import Split
from pallas_kernels.recurrence.split.pieces import REQUEST_COST, Pieces, Ways

_COMPUTE_WARPGROUPS = 3  # The consumers and the preparers together.
_LONG_TOKENS = 960  # With so many tokens of a strip for each SM, pieces can fill the GPU.


def count_consumers(values: Array, batch: Batch, shared_rows: int) -> int:
    """Chooses two consumers if they can share a stage, and if that leaves enough units.

    Those may be whole requests, or at least four pieces of each. `shared_rows` is how many
    consecutive rows of the states have the same keys and queries.
    """
    sms, per_request = current_device().sm_count, values.size // len(values) // ROWS
    strips, work = batch.requests * per_request, len(values) * per_request
    if strips > sms:
        # If even a full batch is little work, a lone request is slower, and wants one consumer.
        are_enough = work + REQUEST_COST * strips >= min(batch.longest, _LONG_TOKENS) * sms
    else:
        are_enough = 2 * strips <= sms and work >= _LONG_TOKENS * sms
    return 2 if shared_rows % (2 * ROWS) == 0 and are_enough else 1


def count_lanes(recurrence: Recurrence, values: Array) -> float:
    """Returns how many requests a scan runs side by side."""
    return current_device().sm_count * recurrence.strips * ROWS / (values.size // len(values))


def scan(
    recurrence: Recurrence, inputs: Any, values: Array, pool: Array, batch: Batch, split: Split
) -> tuple[Array, Array]:
    """Runs a recurrence over a ragged batch. Returns the outputs and the updated pool.

    Args:
        recurrence: The family's part in each role.
        inputs: A pytree of the arrays that `recurrence` reads.
        values: `[tokens, heads, rows]`, in bfloat16. The outputs take its shape and dtype.
        pool: The states, `[slots, heads, rows, columns]`.
        batch: Each request's token rows and slots.
        split: The pieces of the requests that are cut.
    """
    results = _scan(recurrence, inputs, values, batch, split, {}, {"pool": _by_strips(pool)})
    return results["y"].reshape(values.shape), results["pool"].reshape(pool.shape)


def sweep(
    recurrence: Recurrence, inputs: Any, values: Array, states: Array, batch: Batch, split: Split
) -> tuple[Array, Array, Array]:
    """Runs a `scan` for a backward pass, where there are no checkpoints.

    Returns:
        The outputs; the state with which it meets each stage, in their dtype; and the states,
        which only a recurrence that goes backwards updates.
    """
    shape = len(values) // ROWS + batch.requests, *states.shape[1:]
    saved = {
        "saved": jax.ShapeDtypeStruct((shape[0] * shape[1] * shape[2], shape[3]), values.dtype)
    }
    own = _by_strips(states)
    read, written = (
        ({}, saved | {"pool": own}) if recurrence.backwards else ({"initial": own}, saved)
    )
    results = _scan(recurrence, inputs, values, batch, split, read, written)
    final = results.get("pool", states).reshape(states.shape)
    return results["y"].reshape(values.shape), results["saved"].reshape(shape), final


def summarise(
    summary: Summary,
    inputs: Any,
    values: Array,
    batch: Batch,
    pieces: Pieces,
    ways: Ways,
    shapes: Any,
) -> Any:
    """Returns arrays of these `shapes`, where `summary` stored the pieces that `ways` need."""
    return _launch(
        summary,
        lambda producer: producer.summarise(ways),
        roles.summarise,
        {"inputs": inputs, "values": _flat(values), "batch": batch, "split": Split(pieces)},
        {"results": shapes},
    )["results"]


def _flat(values: Array) -> Array:
    return values.reshape(len(values), -1)


def _by_strips(states: Array) -> Array:
    return states.reshape(len(states), -1, ROWS, states.shape[-1])


def _scan(
    recurrence: Recurrence,
    inputs: Any,
    values: Array,
    batch: Batch,
    split: Split,
    read: dict[str, Any],
    written: dict[str, Any],
) -> dict[str, Any]:
    """Launches a scan, with these further fields of `Gmem`."""
    values = _flat(values)
    split = split._replace(entering=jax.tree.map(_by_strips, split.entering))
    y = jax.ShapeDtypeStruct(values.shape, values.dtype)
    return _launch(
        recurrence,
        StageProducer.scan,
        roles.scan,
        {"inputs": inputs, "values": values, "batch": batch, "split": split} | read,
        {"y": y} | written,
    )


def _launch(
    recurrence: Recurrence,
    produce: Callable[[StageProducer], None],
    consume: Callable[[Any, Smem, Gmem, Array], None],
    inputs: dict[str, Any],
    outputs: dict[str, Any],
) -> dict[str, Any]:
    programs = current_device().sm_count
    slots, consumers = recurrence.slots, recurrence.consumers
    preparers = _COMPUTE_WARPGROUPS - consumers
    converters = CONVERTERS if recurrence.convert else 0
    preparer_registers, consumer_registers = recurrence.registers
    spare_registers = REGISTERS - consumers * consumer_registers - preparers * preparer_registers

    def producer(program: Array, _: Array, smem: Smem, **refs: Any) -> None:
        in_one_warp(
            lambda: produce(StageProducer(recurrence, smem, Gmem(**refs), program, programs)),
            others=functools.partial(roles.convert, recurrence, smem) if converters else None,
        )

    def preparer(_: Array, number: Array, smem: Smem, **__: Any) -> None:
        roles.prepare(recurrence, smem, number)

    def consumer(_: Array, half: Array, smem: Smem, **refs: Any) -> None:
        consume(recurrence, smem, Gmem(**refs), half)

    values = operand(slots, (ROWS,), recurrence.strips * ROWS, inputs["values"].dtype)
    buffers = StageBuffers(values, recurrence.buffers())
    return launch(
        [
            Role(consumer, warpgroups=consumers, registers=consumer_registers),
            Role(preparer, warpgroups=preparers, registers=preparer_registers),
            Role(producer, warpgroups=1, registers=spare_registers),
        ],
        name=recurrence.name,
        inputs=inputs,
        outputs=outputs | {"counter": jnp.zeros(4, jnp.int32)},
        smem=Smem(
            ring=Ring.of(buffers, slots, copies=count_copies(recurrence), readers=consumers),
            converted=plgpu.Barrier(num_arrivals=converters, num_barriers=slots)
            if converters
            else None,
            prepared=plgpu.Barrier(num_arrivals=preparers, num_barriers=slots),
            stages=plgpu.SMEM((slots, len(Stage._fields)), jnp.int32),
        ),
        programs=programs,
    )
