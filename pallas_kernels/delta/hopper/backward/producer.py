"""The producer warp of the Hopper backward kernel, which fills the three rings for each stage."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.backward.blocks import Swept
from pallas_kernels.delta.hopper.backward.schedule import Unit, each_unit
from pallas_kernels.delta.hopper.backward.smem import (
    BETA,
    DIM,
    GAMMA,
    OFFSETS,
    RAW_GATE,
    RAW_K,
    RAW_Q,
    SLOPE,
    SLOT,
    BackwardSmem,
)
from pallas_kernels.delta.hopper.gate import channel_terms, log2_decay
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.mosaic_lib import warp
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.ring import Ring, prefetch_strips
from pallas_kernels.mosaic_lib.warp import LANES

_Store = tuple[Ref, int, Array]  # The arguments of a `warp.store` that waits for its ring.


def produce(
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
    """Sends every stage of the program's units, then zeroes its share of the padding rows."""
    tokens, heads = inputs.beta.shape
    key_heads = inputs.k.shape[1] // DIM
    heads_per_key = heads // key_heads
    lane = warp.lane_id()
    keeps_inputs = per_channel and rule.lower_bound is None  # Their ring is then freed last.

    def activate(unit: Unit, head: Array) -> tuple[list[_Store], list[_Store]]:
        """Computes β and the gate's terms, as stores for the input ring and the state ring."""

        def read_tokens(gmem: Ref, first: int) -> Array:
            rows = jnp.minimum(unit.row + first + lane, tokens - 1)
            return jnp.asarray(warp.read(gmem, rows, head))

        a_log = warp.read(inputs.A_log, head)
        with_inputs: list[_Store] = []
        with_state: list[_Store] = []
        gamma = None
        for first in range(0, ROWS, LANES):
            real = first + lane < unit.tokens
            beta = jnp.where(real, rule.strength(read_tokens(inputs.beta, first)), 0)
            with_inputs.append((smem.by_token.at[BETA], first, beta))
            if not per_channel:
                g = log2_decay(rule, inputs, head, a_log, read_tokens(inputs.gate, first), real)
                gamma = warp.running_sum(g) + (
                    0 if gamma is None else warp.shuffle(gamma, LANES - 1)
                )
                with_state.append((smem.by_token.at[GAMMA], first, gamma))
        if per_channel and rule.activate_gate:
            slope, offsets = channel_terms(rule, inputs, head, a_log, lane, DIM)
            with_inputs.append((smem.by_channel.at[SLOPE], 0, slope))
            for first, offset in offsets.items():
                with_inputs.append((smem.by_channel.at[OFFSETS], first, offset))
        return with_inputs, with_state

    def send(unit: Unit, head: Array, number: Array) -> None:
        """Fills the rings with the program's stage of this number, each as soon as it is free."""
        state_rows = pl.ds((unit.item * heads + head) * DIM, DIM)

        def fetch_tokens(ring: Ring, gmem: Ref, head: Array, target: Ref) -> None:
            ring.copy_strips(SLOT, gmem, (pl.ds(unit.row, ROWS),), head * DIM, target)

        def fetch_state(ring: Ring, gmem: Ref, target: Ref) -> None:
            ring.copy_strips(SLOT, gmem, (state_rows,), 0, target)

        # The rings of D and S are free only just in time, so those two wait in L2.
        warp.prefetch(swept.d_leaving.at[state_rows])
        warp.prefetch(swept.entering.at[state_rows])
        with_inputs, with_state = activate(unit, head)

        def send_inputs() -> None:
            smem.input_ring.reserve(number)
            fetch_tokens(smem.input_ring, inputs.q, unit.key_head, smem.raw.at[RAW_Q])
            fetch_tokens(smem.input_ring, inputs.k, unit.key_head, smem.raw.at[RAW_K])
            if per_channel:
                fetch_tokens(smem.input_ring, inputs.gate, head, smem.raw.at[RAW_GATE])
            for store in with_inputs:
                warp.store(*store)
            smem.input_ring.publish(SLOT)

        if keeps_inputs:
            for gmem in (inputs.q, inputs.k, inputs.gate):
                prefetch_strips(gmem, (pl.ds(unit.row, ROWS),), head * DIM, DIM)
        else:
            send_inputs()

        smem.state_ring.reserve(number)
        fetch_state(smem.state_ring, swept.entering, smem.state)
        fetch_tokens(smem.state_ring, swept.d_v, head, smem.d_v)
        for store in with_state:
            warp.store(*store)
        smem.state_ring.publish(SLOT)

        smem.d_state_ring.reserve(number)
        fetch_state(smem.d_state_ring, swept.d_leaving, smem.d_state)
        fetch_tokens(smem.d_state_ring, swept.error, head, smem.error)
        fetch_tokens(smem.d_state_ring, swept.d_output, head, smem.d_output)
        smem.d_state_ring.publish(SLOT)
        if keeps_inputs:
            send_inputs()

    def send_unit(unit: Unit, done: Array) -> None:
        def send_head(i: Array, _: None) -> None:
            send(unit, unit.key_head * heads_per_key + i, done * heads_per_key + i)

        lax.fori_loop(jnp.int32(0), jnp.int32(heads_per_key), send_head, None)

    sent = heads_per_key * each_unit(batch, key_heads, program, programs, send_unit)
    by_channel = (out.q, out.k, out.gate) if per_channel else (out.q, out.k)
    warp.zero_padding(batch, program, programs, *by_channel)
    for ring in (smem.input_ring, smem.state_ring, smem.d_state_ring):
        ring.drain(sent)
