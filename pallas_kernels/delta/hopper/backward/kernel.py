"""Launches the kernel, and fetches its stages."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import iota
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.backward.blocks import BlockKernel, Swept
from pallas_kernels.delta.hopper.backward.consumer import consume
from pallas_kernels.delta.hopper.backward.smem import (
    BETA,
    DIM,
    OFFSETS,
    SLOPE,
    SUMS,
    BackwardSmem,
    Unit,
    each_unit,
)
from pallas_kernels.delta.hopper.gate import log2_decay, sigmoid_terms
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.launch import Role, in_one_warp, launch
from pallas_kernels.mosaic_lib.ring import CONSUMERS, Ring
from pallas_kernels.mosaic_lib.warp import LANES


def gradients(inputs: DeltaInputs, batch: Batch, swept: Swept, rule: Rule) -> DeltaInputs:
    """Those of all but v. Those of β and of a scalar gate are of the activated values."""
    (tokens, heads, _), programs = inputs.v.shape, current_device().sm_count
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

    def producer(program: Array, _: Array, smem: BackwardSmem, **refs: Any) -> None:
        in_one_warp(lambda: _produce(rule, per_channel, smem, program, programs, **refs))

    def consumer(
        program: Array,
        half: Array,
        smem: BackwardSmem,
        inputs: DeltaInputs,
        batch: Batch,
        out: DeltaInputs,
        **_: Any,
    ) -> None:
        consume(rule, per_channel, smem, half, program, programs, inputs, batch, out)

    d = launch(
        [Role(consumer, CONSUMERS, registers=240), Role(producer, 1, registers=24)],
        name="hopper_delta_gradients",
        inputs={"inputs": inputs._replace(**flat, **absent), "batch": batch, "swept": swept},
        outputs={"out": DeltaInputs(**out, **absent)},
        smem=BackwardSmem.of(per_channel),
        programs=programs,
    )["out"]

    def total(parts: Array) -> Array:
        used = (iota(tokens) < batch.tokens)[:, None]
        return jnp.where(used, parts.reshape(CONSUMERS, tokens, heads).sum(0), 0)

    d = d._replace(q=d.q.reshape(inputs.q.shape), k=d.k.reshape(inputs.k.shape), beta=total(d.beta))
    if not per_channel:
        return DeltaInputs(*d._replace(gate=total(d.gate)))
    d_gate = d.gate.reshape(inputs.gate.shape)
    a_log = None if inputs.A_log is None else total(d.A_log).sum(0)
    bias = None if inputs.dt_bias is None else d_gate.sum(0, dtype=jnp.float32)
    return DeltaInputs(*d._replace(gate=d_gate, A_log=a_log, dt_bias=bias))


BLOCK_KERNEL = BlockKernel(ROWS, gradients)


def _produce(
    rule: Rule,
    per_channel: bool,
    smem: BackwardSmem,
    program: Array,
    programs: int,
    *,
    inputs: DeltaInputs,
    batch: Batch,
    swept: Swept,
    out: DeltaInputs,
) -> None:
    (tokens, heads), key_heads = inputs.beta.shape, inputs.k.shape[1] // DIM
    group, lane = heads // key_heads, warp.numbers()

    def send(unit: Unit, head: Array, number: Array) -> None:
        states = pl.ds((unit.item * heads + head) * DIM, DIM)

        def by_token(ref: Ref, first: int) -> Array:
            rows = jnp.minimum(unit.row + first + lane, tokens - 1)
            return jnp.asarray(warp.read(ref, rows, head))

        def fetch(ring: Ring, array: Ref, target: Ref, of_head: Array = head) -> None:
            ring.copy_strips(0, array, (pl.ds(unit.row, ROWS),), of_head * DIM, target)

        def fetch_state(ring: Ring, array: Ref, target: Ref) -> None:
            ring.copy_strips(0, array, (states,), 0, target)

        for array in (swept.d_leaving, swept.entering):  # Their rings are free only just in time.
            warp.prefetch(array.at[states])

        a_log, early = warp.read(inputs.A_log, head), []
        sums: list[Array] = []
        for first in range(0, ROWS, LANES):
            real = first + lane < unit.tokens
            beta = jnp.where(real, rule.strength(by_token(inputs.beta, first)), 0)
            early.append((smem.columns.at[BETA], first, beta))
            if not per_channel:
                gate = by_token(inputs.gate, first)
                g = log2_decay(rule, inputs, head, a_log, gate, real)
                sums.append(warp.running_sum(g) + (warp.take(sums[-1], LANES - 1) if sums else 0))
        if per_channel:
            slope, offsets = sigmoid_terms(inputs, head, a_log, lane, DIM)
            early.append((smem.channels.at[SLOPE], 0, slope))
            early += [(smem.channels.at[OFFSETS], *entry) for entry in offsets.items()]

        ring = smem.first
        ring.reserve(number)
        fetch(ring, inputs.q, ring.buffers.at[0], unit.key_head)
        fetch(ring, inputs.k, ring.buffers.at[1], unit.key_head)
        if per_channel:
            fetch(ring, inputs.gate, ring.buffers.at[2])
        for entry in early:
            warp.store(*entry)
        ring.publish(0)

        ring = smem.second
        ring.reserve(number)
        fetch_state(ring, swept.entering, ring.buffers.at[0])
        fetch(ring, swept.d_v, smem.cotangents.at[1])
        for i, x in enumerate(sums):
            warp.store(smem.columns.at[SUMS], i * LANES, x)
        ring.publish(0)

        ring = smem.third
        ring.reserve(number)
        fetch_state(ring, swept.d_leaving, ring.buffers[0].at[0])
        fetch(ring, swept.error, ring.buffers[1].at[0])
        fetch(ring, swept.d_output, smem.cotangents.at[0])
        ring.publish(0)

    def run(unit: Unit, done: Array) -> None:
        def member(i: Array, _: None) -> None:
            send(unit, unit.key_head * group + i, done * group + i)

        lax.fori_loop(jnp.int32(0), jnp.int32(group), member, None)

    sent = group * each_unit(batch, key_heads, program, programs, run)
    warp.zero_padding(batch, program, programs, *(out.q, out.k, out.gate)[: 2 + per_channel])
    for ring in smem[:3]:
        ring.drain(sent)
