"""The delta rule's backward pass, from its inputs alone.

Two scans run over the chunks (`sweeps`), and then a kernel takes blocks of
tokens side by side (`blocks`). Sums over its programs come afterwards (`key_gradient`, and XLA), so
no result depends on the order in which programs run.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch.sums import WHOLE, RowSums
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import divide, iota, tile_size
from pallas_kernels.common.maths import cast_like, widened
from pallas_kernels.common.tracing import Ref
from pallas_kernels.delta.backward.blocks import BlockTiling, Passes, Swept
from pallas_kernels.delta.backward.channel_gate import ChannelGradients, span_tables
from pallas_kernels.delta.backward.key_gradient import key_gradient
from pallas_kernels.delta.backward.scalar_gate import ScalarGradients
from pallas_kernels.delta.backward.sweeps import sweep
from pallas_kernels.delta.chunks import Chunking
from pallas_kernels.delta.inputs import DeltaInputs, Rule
from pallas_kernels.delta.precision import at_enough_precision
from pallas_kernels.delta.prefill import choose_tiling
from pallas_kernels.delta.scan import ScanTiling
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, block, fill_rows


def choose_tilings(inputs: DeltaInputs, batch: Batch, rule: Rule) -> tuple[ScanTiling, BlockTiling]:
    """Picks the tuning of the two scans, and of the kernel that takes the blocks.

    Longer blocks would save fewer states, but their tiles would not fit in registers.
    """
    scan = choose_tiling(inputs, batch, rule)
    roomy = current_device().is_roomy
    if rule.wide:
        warps = 2 if inputs.per_channel else 1
        return scan, BlockTiling(tokens=16, channels=32, values=32, warps=warps)
    # These scans also stage the states that they save, which takes registers and smem.
    if inputs.k.shape[-1] > 128:
        scan = dataclasses.replace(scan, rows=32, warps=4, stages=scan.stages if roomy else 1)
    if not roomy:
        scan = dataclasses.replace(scan, stages=min(scan.stages, 2))
        return scan, BlockTiling(tokens=32, channels=64, values=64, warps=4)
    if not inputs.per_channel:
        return scan, BlockTiling(tokens=64, channels=64, values=128, warps=4)
    # Four warps take 64 channels. With a bounded gate a loop over them spills little, and then two
    # programs share an SM.
    warps = 8 if inputs.k.shape[-1] > 64 and not rule.bounds_decay else 4
    return scan, BlockTiling(tokens=32, channels=16 * warps, values=128, warps=warps)


def gradients(
    arrays: tuple[DeltaInputs, Array, Batch],
    _: None,
    cotangents: tuple[Array, Array],
    *,
    rule: Rule,
    sums: RowSums = WHOLE,
    bfloat16_passes: Passes | None = None,
) -> tuple[DeltaInputs, Array, None]:
    """Returns the cotangents of `prefill`'s arrays. Every request must resume from a slot.

    Any `bfloat16_passes` run in place of this folder's own, unless `Rule.wide` is set.
    """
    inputs, initial, batch = arrays
    d_output, d_final = cotangents

    def run(rule: Rule) -> tuple[DeltaInputs, Array]:
        operands, d_o = widened((inputs, d_output)) if rule.wide else (inputs, d_output)
        passes = (None if rule.wide else bfloat16_passes) or _triton_passes(operands, batch, rule)
        swept, d_initial = passes.sweep(operands, initial, batch, (d_o, d_final), rule)
        d = passes.blocks(operands, batch, swept, rule, sums)._replace(v=swept.d_v)
        d = _through_activations(operands, batch, d, rule, sums)
        return cast_like(d, like=inputs)._replace(A_log=d.A_log, dt_bias=d.dt_bias), d_initial

    return *at_enough_precision(run, inputs, batch, rule), None


def _triton_passes(inputs: DeltaInputs, batch: Batch, rule: Rule) -> Passes:
    """These take q, k, v and the output's cotangent in `Rule.operand_dtype`."""
    scan, tiling = choose_tilings(inputs, batch, rule)
    return Passes(
        functools.partial(sweep, tiling=scan, block_tokens=tiling.tokens),
        functools.partial(_block_gradients, tiling=tiling),
    )


def _through_activations(
    inputs: DeltaInputs, batch: Batch, d: DeltaInputs, rule: Rule, sums: RowSums
) -> DeltaInputs:
    """Takes the gradients of β and of a scalar gate back to their raw values."""

    def vjp(activation: Callable[..., Array], d: Array, raw: Array, *parameters: Any) -> Any:
        used = (iota(len(raw)) < batch.tokens)[:, None]  # Padding may hold NaN.
        by_token = jax.tree.map(lambda x: jnp.broadcast_to(x, raw.shape), parameters)
        _, activation_vjp = jax.vjp(activation, *widened((jnp.where(used, raw, 0), *by_token)))
        d_raw, *shares = activation_vjp(jnp.where(used, d, 0))
        return d_raw, *jax.tree.map(sums.of_rows, shares)

    if not inputs.per_channel:
        gate, a_log, bias = vjp(rule.log_decay, d.gate, inputs.gate, inputs.A_log, inputs.dt_bias)
        d = d._replace(gate=gate, A_log=a_log, dt_bias=bias)
    (beta,) = vjp(rule.strength, d.beta, inputs.beta)
    return d._replace(beta=beta)


def _block_gradients(
    inputs: DeltaInputs, batch: Batch, swept: Swept, rule: Rule, sums: RowSums, tiling: BlockTiling
) -> DeltaInputs:
    """Runs Triton's `Passes.blocks`. A program takes one head of a worker's share of the blocks."""
    tokens, heads, _ = inputs.v.shape
    key_dim = inputs.k.shape[2]
    per_channel = inputs.per_channel
    blocks = Chunking(tiling.tokens, shifts=False)
    workers = blocks.workers(batch, tokens)

    def kernel(
        program: Array,
        inputs: DeltaInputs,
        batch: Batch,
        swept: Swept,
        tables: Any,
        out: DeltaInputs,
    ) -> None:
        worker, head = divide(program, heads)

        def run(item: Array, rows: Axis) -> None:
            if per_channel:
                ChannelGradients(inputs, rule, item, rows, swept, tiling, out, head).store(tables)
            else:
                ScalarGradients(inputs, rule, item, rows, swept, tiling, out, head).store()

        blocks.visit(batch, tokens, worker, run)
        if per_channel:
            columns = block(0, tile_size(key_dim), key_dim)
            fill_rows(out.gate, batch.tokens, tokens, head, columns, worker=worker, workers=workers)

    keys: Ref = jax.ShapeDtypeStruct((tokens, heads, key_dim), inputs.k.dtype)
    scalars: Ref = jax.ShapeDtypeStruct((tokens, heads), jnp.float32)
    absent: Ref = None
    out = DeltaInputs(
        q=keys, k=keys, v=absent, gate=scalars, beta=scalars, A_log=None, dt_bias=None
    )
    tables = None
    if per_channel:  # Each block writes its share of a parameter's gradient.
        items = blocks.capacity(batch, tokens)
        parameters = inputs.A_log, inputs.dt_bias
        a_log, bias = jax.tree.map(lambda x: jnp.zeros((items, *x.shape), jnp.float32), parameters)
        gate: Ref = jax.ShapeDtypeStruct(inputs.gate.shape, inputs.gate.dtype)
        out = out._replace(gate=gate, A_log=a_log, dt_bias=bias)
        tables = span_tables(rule, tiling.tokens)
    out = launch(
        kernel,
        name=f"delta_{'channel' if per_channel else 'scalar'}_gradients",
        inputs={"inputs": inputs, "batch": batch, "swept": swept, "tables": tables},
        outputs={"out": out},
        programs=workers * heads,
        warps=tiling.warps,
    )["out"]
    rows, shares = blocks.request_starts(batch, tokens), (out.A_log, out.dt_bias)
    a_log, bias = jax.tree.map(lambda x: sums.of_items(x, rows, tokens), shares)
    q = key_gradient(inputs.q, out.q, batch, rule)
    k = key_gradient(inputs.k, out.k, batch, rule)
    return out._replace(q=q, k=k, A_log=a_log, dt_bias=bias)
