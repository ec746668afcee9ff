"""Launches the kernel, and fetches its stages."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch import Batch
from pallas_kernels.delta.blocks import Swept
from pallas_kernels.delta.inputs import Inputs, Rule, gate_rate
from pallas_kernels.device import current_device
from pallas_kernels.hopper import lanes
from pallas_kernels.hopper.gradients.layout import (
    BETA,
    DIM,
    OFFSETS,
    SLOPE,
    SUMS,
    Shared,
    Unit,
    each_unit,
)
from pallas_kernels.hopper.gradients.stage import consume
from pallas_kernels.hopper.instructions import ROWS
from pallas_kernels.hopper.lanes import LANES
from pallas_kernels.hopper.launch import CONSUMERS, Ring, Role, in_one_warp, launch
from pallas_kernels.launch import Ref
from pallas_kernels.maths import LOG2_DECAY_FLOOR, LOG2_E
from pallas_kernels.tiles import cdiv, iota

BLOCK_TOKENS = ROWS
_MOST_SHARING = 8


def takes(inputs: Inputs) -> bool:
    """Of the calls that the forward kernel takes. The gradients of a shared key are summed in 16
    bits, so few heads may share one; and a gate by channel leaves no registers for that sum."""
    (_, heads, value_dim), (_, key_heads, key_dim) = inputs.v.shape, inputs.k.shape
    most = 1 if inputs.per_channel else _MOST_SHARING
    return key_dim == value_dim == DIM and heads <= most * key_heads


def gradients(inputs: Inputs, batch: Batch, swept: Swept, rule: Rule) -> Inputs:
    """Those of all but v. Those of β and of a scalar gate are of the activated values."""
    (tokens, heads, _), programs = inputs.v.shape, current_device().cores
    per_channel, absent = inputs.per_channel, dict[str, Any](v=None)
    flat = {name: getattr(inputs, name).reshape(tokens, -1) for name in ("q", "k", "gate")}
    swept = Swept(
        *(x.reshape(tokens, -1) for x in swept[:3]), *(x.reshape(-1, DIM) for x in swept[3:])
    )

    # What is summed over the channels comes in a part from each consumer.
    parts: Ref = jax.ShapeDtypeStruct((CONSUMERS * tokens * heads,), jnp.float32)
    q, k, gate = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in flat.values())
    out: Any = {"q": q, "k": k, "gate": parts, "beta": parts, "A_log": None, "dt_bias": None}
    if per_channel:
        out |= {"gate": gate, "A_log": None if inputs.A_log is None else parts}

    def producer(program: Array, _: Array, shared: Shared, **refs: Any) -> None:
        in_one_warp(lambda: _produce(rule, per_channel, shared, program, programs, **refs))

    def consumer(
        program: Array,
        half: Array,
        shared: Shared,
        inputs: Inputs,
        batch: Batch,
        out: Inputs,
        **_: Any,
    ) -> None:
        consume(rule, per_channel, shared, half, program, programs, inputs, batch, out)

    d = launch(
        [Role(consumer, CONSUMERS, registers=240), Role(producer, 1, registers=24)],
        name="hopper_delta_gradients",
        inputs={"inputs": inputs._replace(**flat, **absent), "batch": batch, "swept": swept},
        outputs={"out": Inputs(**out, **absent)},
        shared=Shared.of(per_channel),
        programs=programs,
    )["out"]

    def total(parts: Array) -> Array:
        used = (iota(tokens) < batch.tokens)[:, None]
        return jnp.where(used, parts.reshape(CONSUMERS, tokens, heads).sum(0), 0)

    d = d._replace(q=d.q.reshape(inputs.q.shape), k=d.k.reshape(inputs.k.shape), beta=total(d.beta))
    if not per_channel:
        return Inputs(*d._replace(gate=total(d.gate)))
    d_gate = d.gate.reshape(inputs.gate.shape)
    a_log = None if inputs.A_log is None else total(d.A_log).sum(0)
    bias = None if inputs.dt_bias is None else d_gate.sum(0, dtype=jnp.float32)
    return Inputs(*d._replace(gate=d_gate, A_log=a_log, dt_bias=bias))


def _produce(
    rule: Rule,
    per_channel: bool,
    shared: Shared,
    program: Array,
    programs: int,
    *,
    inputs: Inputs,
    batch: Batch,
    swept: Swept,
    out: Inputs,
) -> None:
    (tokens, heads), key_heads = inputs.beta.shape, inputs.k.shape[1] // DIM
    group, lane = heads // key_heads, lanes.numbers()

    def read(ref: Ref, *index: Array) -> Any:
        return None if ref is None else lanes.readable(ref)[index].astype(jnp.float32)

    def send(unit: Unit, head: Array, number: Array) -> None:
        states = pl.ds((unit.item * heads + head) * DIM, DIM)

        def by_token(ref: Ref, first: int) -> Array:
            return read(ref, jnp.minimum(unit.row + first + lane, tokens - 1), head)

        def fetch(ring: Ring, array: Ref, target: Ref, of_head: Array = head) -> None:
            ring.copy_strips(0, array, (pl.ds(unit.row, ROWS),), of_head * DIM, target)

        def fetch_state(ring: Ring, array: Ref, target: Ref) -> None:
            ring.copy_strips(0, array, (states,), 0, target)

        for array in (swept.d_leaving, swept.entering):  # Their rings are free only just in time.
            lanes.prefetch(array.at[states])

        a_log, early = read(inputs.A_log, head), []
        sums: list[Array] = []
        for first in range(0, ROWS, LANES):
            real = first + lane < unit.tokens
            beta = jnp.where(real, rule.strength(by_token(inputs.beta, first)), 0)
            early.append((shared.columns.at[BETA], first, beta))
            if not per_channel:
                gate = by_token(inputs.gate, first)
                g = LOG2_E * rule.log_decay(gate, a_log, read(inputs.dt_bias, head))
                g = jnp.where(real, jnp.where(g < LOG2_DECAY_FLOOR, LOG2_DECAY_FLOOR, g), 0)
                sums.append(lanes.running_sum(g) + (lanes.take(sums[-1], LANES - 1) if sums else 0))
        if per_channel:
            slope = -LOG2_E * gate_rate(a_log)
            early.append((shared.channels.at[SLOPE], 0, slope))
            for first in range(0, DIM, LANES):
                bias = read(inputs.dt_bias, head, first + lane)
                early.append(
                    (shared.channels.at[OFFSETS], first, slope * (0 if bias is None else bias))
                )

        ring = shared.first
        ring.reserve(number)
        fetch(ring, inputs.q, ring.buffers.at[0], unit.key_head)
        fetch(ring, inputs.k, ring.buffers.at[1], unit.key_head)
        if per_channel:
            fetch(ring, inputs.gate, ring.buffers.at[2])
        for entry in early:
            lanes.store(*entry)
        ring.publish(0)

        ring = shared.second
        ring.reserve(number)
        fetch_state(ring, swept.entering, ring.buffers.at[0])
        fetch(ring, swept.d_v, shared.cotangents.at[1])
        for i, x in enumerate(sums):
            lanes.store(shared.columns.at[SUMS], i * LANES, x)
        ring.publish(0)

        ring = shared.third
        ring.reserve(number)
        fetch_state(ring, swept.d_leaving, ring.buffers[0].at[0])
        fetch(ring, swept.error, ring.buffers[1].at[0])
        fetch(ring, swept.d_output, shared.cotangents.at[0])
        ring.publish(0)

    def run(unit: Unit, done: Array) -> None:
        def member(i: Array, _: None) -> None:
            send(unit, unit.key_head * group + i, done * group + i)

        lax.fori_loop(jnp.int32(0), jnp.int32(group), member, None)

    sent = group * each_unit(batch, key_heads, program, programs, run)
    share = cdiv(tokens - batch.tokens, programs)
    first = batch.tokens + program * share
    for ref in (out.q, out.k, out.gate)[: 2 + per_channel]:
        lanes.blank_rows(ref, (first, jnp.minimum(first + share, tokens)), 0, ref.shape[1])
    for ring in shared[:3]:
        ring.drain(sent)
