"""Checkpoint export, for states that were saved outside a pool."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from pallas_kernels.common.indexing import iota
from pallas_kernels.recurrence.backends import EXPORT
from pallas_kernels.recurrence.export import ExportInputs, ExportSizes
from recurrent_jax.ops.binding import Layer, Stacks
from recurrent_jax.ops.checks import Shapes, flag
from recurrent_jax.ops.dispatch import Backend, Op
from recurrent_jax.ops.docstrings import COMMON
from recurrent_jax.ops.packed import put, put_histories
from recurrent_jax.plans.docstrings import documented
from recurrent_jax.plans.metadata import (
    Ints,
    counts,
    device_vector,
    first_repeat,
    first_where,
    integer,
    is_traced,
    vector,
)
from recurrent_jax.plans.slots import Numbering


@documented(COMMON)
def export_checkpoints(
    checkpoint: Float[Array, "requests heads rows columns"],
    raw_qkv: Float[Array, "tokens channels"],
    pool: Float[Array, "*layers slots heads rows columns"],
    conv_pool: Float[Array, "*layers slots history channels"],
    cu_seqlens: Ints,
    checkpoint_offsets: Ints,
    checkpoint_slots: Ints,
    *,
    state_len: int | None = None,
    null_slot: int | None = None,
    keep_stale_history: bool = False,
    layer: Layer = None,
    backend: Backend = "auto",
) -> tuple[
    Float[Array, "*layers slots heads rows columns"], Float[Array, "*layers slots history channels"]
]:
    """Copies each request's saved state, and the conv inputs before it, into its checkpoint slot.

    This is vLLM's exporter, for states that another kernel saved; the prefill ops of this library
    save checkpoints themselves. Floating arrays are bfloat16, float16 or float32, and are rounded
    to the pools' dtypes. The integers may be traced.

    Args:
        checkpoint: `[requests, heads, rows, columns]`: each request's state after
            `checkpoint_offsets` of its tokens.
        raw_qkv: `[tokens, channels]`: the convolution's packed inputs.
        pool: `[slots, heads, rows, columns]`: the recurrence's states. Donate it to update it in
            place.
        conv_pool: `[slots, history, channels]`: the convolution's states. Donate it too.
        cu_seqlens: Integers `[requests + 1]`. Request i owns the rows from entry i up to entry i +
            1.
        checkpoint_offsets: Integers `[requests]`, from `state_len` to the request's length; 0 or
            less copies nothing. Others are refused. If they are traced, one past its request copies
            nothing, and one below `state_len` copies the state with a history of NaN, so that a
            request which resumes from that slot gets NaN.
        checkpoint_slots: Distinct integers `[requests]`. A negative one, or a traced one past the
            pool, is null and copies nothing.
        state_len: The rows of a conv slot to write: all by default, `taps − 1` for a wider pool.
        null_slot: One more slot number that means null; vLLM's is 0. None by default.
        keep_stale_history: Whether a traced offset below `state_len` leaves the slot's old history
            in place of NaN, as vLLM's kernel does, for a caller who then writes that history. False
            by default.
        $layer
        $backend

    Returns:
        `pool` and `conv_pool`.
    """
    shapes = Shapes()
    stacks = Stacks(shapes, layer)
    raw = shapes.array("raw_qkv", raw_qkv, "tokens channels")
    saved = shapes.array("checkpoint", checkpoint, "requests heads rows columns")
    histories = stacks.merge("conv_pool", conv_pool, "slots history channels")
    states = stacks.merge("pool", pool, "slots heads rows columns")
    size, width = len(saved), shapes["history"]
    inputs = ExportInputs(
        raw,
        saved.reshape(size, -1),
        device_vector("cu_seqlens", cu_seqlens, size + 1, "the requests of checkpoint + 1"),
        device_vector("checkpoint_offsets", checkpoint_offsets, size, "the requests of checkpoint"),
        device_vector("checkpoint_slots", checkpoint_slots, size, "the requests of checkpoint"),
        stacks.index(),
    )
    sizes = ExportSizes(
        history=width if state_len is None else integer("state_len", state_len, 1, width),
        null_slot=-1 if null_slot is None else integer("null_slot", null_slot, -(2**31), 2**31 - 1),
        layers=stacks.layers,
        per_layer=shapes["slots"],
        keep_stale_history=flag("keep_stale_history", keep_stale_history),
    )
    _check_values(cu_seqlens, checkpoint_offsets, checkpoint_slots, len(raw), sizes)
    flat = states.reshape(-1, math.prod(states.shape[1:]))
    histories, flat = _EXPORT(backend, inputs, histories, flat, sizes=sizes)
    return flat.reshape(pool.shape), histories.reshape(conv_pool.shape)


def _check_values(
    cu_seqlens: Ints, offsets: Ints, slots: Ints, tokens: int, sizes: ExportSizes
) -> None:
    """Refuses the faults that show in those of the integers that are not traced."""
    lengths = None
    if not is_traced(cu_seqlens):
        starts = counts("cu_seqlens", cu_seqlens)
        lengths = np.diff(starts)
        if (lengths < 0).any() or starts[-1] > tokens:
            raise ValueError(
                f"cu_seqlens must ascend within the {tokens} rows of raw_qkv, got {starts}"
            )
    if is_traced(offsets):
        return
    given = vector("checkpoint_offsets", offsets)
    saves = given > 0
    if not is_traced(slots):
        numbering = Numbering(sizes.per_layer, sizes.null_slot, "pool")
        targets = numbering.vector("checkpoint_slots", slots, len(given))
        saves &= targets >= 0
        if (slot := first_repeat(targets[saves])) is not None:
            raise ValueError(f"checkpoint_slots: slot {slot} is written twice")
    if lengths is not None and (i := first_where(saves & (given > lengths))) is not None:
        raise ValueError(
            f"checkpoint_offsets[{i}] is {given[i]}, past request {i}'s {lengths[i]} tokens"
        )
    if (i := first_where(saves & (given < sizes.history))) is not None:
        raise ValueError(
            f"checkpoint_offsets[{i}] is {given[i]}, but must be at least state_len="
            f"{sizes.history}, so that the request's tokens cover the conv history"
        )


def _formula(
    inputs: ExportInputs, conv_pool: Array, pool: Array, *, sizes: ExportSizes
) -> tuple[Array, Array]:
    slot, first, saves_state, saves_history = sizes.locate(inputs, iota(len(inputs.slots)))
    history = jnp.take(inputs.raw, first[:, None] + iota(sizes.history), axis=0, mode="clip")
    history = jnp.where((inputs.offsets >= sizes.history)[:, None, None], history, jnp.nan)
    conv_pool = put_histories(conv_pool, slot, saves_history, history)
    return conv_pool, put(pool, slot, saves_state, inputs.checkpoint)


_EXPORT = Op(
    "export_checkpoints", _formula, _formula, EXPORT, derivative="packed_ssd or packed_delta_rule"
)
