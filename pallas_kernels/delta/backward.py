"""The delta rule's backward pass, from its inputs alone.

The chunks are prepared again, two scans run over them (`sweeps`), and a kernel takes blocks of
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

from pallas_kernels.batch import Batch
from pallas_kernels.delta.blocks import BlockConfig, Swept
from pallas_kernels.delta.channel_gradients import ChannelGradients, span_tables
from pallas_kernels.delta.chunks import Chunking
from pallas_kernels.delta.inputs import Inputs, Rule
from pallas_kernels.delta.key_gradient import key_gradient
from pallas_kernels.delta.precision import at_enough_precision
from pallas_kernels.delta.prefill import choose_config
from pallas_kernels.delta.prepare import prepare
from pallas_kernels.delta.scalar_gradients import ScalarGradients
from pallas_kernels.delta.scan import Config
from pallas_kernels.delta.sweeps import Sweeps
from pallas_kernels.device import current_device
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import narrowed, widened
from pallas_kernels.schedule import fill_rows
from pallas_kernels.tiles import Axis, block, divide, iota, tile_size


def choose_configs(inputs: Inputs, batch: Batch, rule: Rule) -> tuple[Config, BlockConfig]:
    """Longer blocks would save fewer states, but their tiles would not fit in registers."""
    scan, roomy = choose_config(inputs, batch, rule), current_device().is_roomy
    if rule.wide:
        return scan, BlockConfig(tokens=16, channels=32, values=32, warps=1 + inputs.per_channel)
    # These scans also stage the states that they save, which takes registers and shared memory.
    if inputs.k.shape[-1] > 128:
        scan = dataclasses.replace(scan, rows=32, warps=4, stages=scan.stages if roomy else 1)
    if not roomy:
        scan = dataclasses.replace(scan, stages=min(scan.stages, 2))
        return scan, BlockConfig(tokens=32, channels=64, values=64, warps=4)
    if not inputs.per_channel:
        return scan, BlockConfig(tokens=64, channels=64, values=128, warps=4)
    # Four warps take 64 channels. With a bounded gate a loop over them spills little, and then two
    # programs share a core.
    warps = 8 if inputs.k.shape[-1] > 64 and not rule.bounds_decay else 4
    return scan, BlockConfig(tokens=32, channels=16 * warps, values=128, warps=warps)


def backward(
    arrays: tuple[Inputs, Array, Batch],
    _: None,
    cotangents: tuple[Array, Array],
    *,
    rule: Rule,
    hopper: bool = False,
) -> tuple[Inputs, Array, None]:
    """The cotangents of `prefill`'s arrays, where request i has slot i.

    With `hopper`, a Mosaic kernel takes the blocks if it can.
    """
    (inputs, initial, batch), (d_output, d_final) = arrays, cotangents

    def run(rule: Rule) -> tuple[Inputs, Array]:
        operands, d_o = widened((inputs, d_output)) if rule.wide else (inputs, d_output)
        d, d_initial = _gradients(operands, initial, batch, d_o, d_final, rule, hopper)
        return narrowed(d, like=inputs), d_initial

    return *at_enough_precision(run, inputs, batch, rule), None


def _gradients(
    inputs: Inputs,
    initial: Array,
    batch: Batch,
    d_output: Array,
    d_final: Array,
    rule: Rule,
    hopper: bool,
) -> tuple[Inputs, Array]:
    """The kernels of `backward`. q, k, v and `d_output` are in `Rule.operand_dtype`."""
    scan, config = choose_configs(inputs, batch, rule)
    size = config.tokens
    find_gradients: Callable[..., Inputs] = functools.partial(_block_gradients, config=config)
    if hopper and not rule.wide:
        from pallas_kernels.hopper.gradients import kernel

        if kernel.takes(inputs):
            size, find_gradients = kernel.BLOCK_TOKENS, kernel.gradients
    chunks, blocks = Chunking(scan.chunk, shifts=False), Chunking(size, shifts=False)
    sweeps = Sweeps(inputs, batch, prepare(inputs, batch, chunks, rule), chunks, blocks, rule)
    error, entering = sweeps.forwards(initial, scan)
    d_v, d_leaving, d_initial = sweeps.backwards(d_output, d_final, scan)
    swept = Swept(d_output, d_v, error, entering, d_leaving)

    def pull(activation: Callable[..., Array], d: Array, raw: Array, *parameters: Any) -> Any:
        """Through the activation of a scalar for each token and head. Padding may hold NaN."""
        used = (iota(len(raw)) < batch.tokens)[:, None]
        wide = widened((jnp.where(used, raw, 0), *parameters))
        return jax.vjp(activation, *wide)[1](jnp.where(used, d, 0))

    d = find_gradients(inputs, batch, swept, rule)._replace(v=d_v)
    if not inputs.per_channel:
        gate, a_log, bias = pull(rule.log_decay, d.gate, inputs.gate, inputs.A_log, inputs.dt_bias)
        d = d._replace(gate=gate, A_log=a_log, dt_bias=bias)
    return d._replace(beta=pull(rule.strength, d.beta, inputs.beta)[0]), d_initial


def _block_gradients(
    inputs: Inputs, batch: Batch, swept: Swept, rule: Rule, config: BlockConfig
) -> Inputs:
    """The gradients of all but v. Those of β and of a scalar gate are of the activated values."""
    (tokens, _, key_dim), heads = inputs.k.shape, inputs.v.shape[1]
    blocks, per_channel = Chunking(config.tokens, shifts=False), inputs.per_channel
    lanes = blocks.lanes(batch, tokens)

    def kernel(
        program: Array, inputs: Inputs, batch: Batch, swept: Swept, tables: Any, out: Inputs
    ) -> None:
        lane, head = divide(program, heads)

        def run(item: Array, rows: Axis) -> None:
            kind = ChannelGradients if per_channel else ScalarGradients
            kind(inputs, rule, item, rows, swept, config, out, head).store(tables)

        blocks.visit(batch, tokens, lane, run)
        if per_channel:
            columns = block(0, tile_size(key_dim), key_dim)
            fill_rows(out.gate, batch.tokens, tokens, head, columns, lane=lane, lanes=lanes)

    keys: Ref = jax.ShapeDtypeStruct((tokens, heads, key_dim), inputs.k.dtype)
    scalars: Ref = jax.ShapeDtypeStruct((tokens, heads), jnp.float32)
    absent: Ref = None
    out, tables = Inputs(keys, keys, absent, scalars, scalars, None, None), None
    if per_channel:  # Each block writes its share of a parameter's gradient.
        items, parameters = blocks.capacity(batch, tokens), (inputs.A_log, inputs.dt_bias)
        a_log, bias = jax.tree.map(lambda x: jnp.zeros((items, *x.shape), jnp.float32), parameters)
        gate: Ref = jax.ShapeDtypeStruct(inputs.gate.shape, inputs.gate.dtype)
        out = out._replace(gate=gate, A_log=a_log, dt_bias=bias)
        tables = span_tables(rule, config.tokens)
    out = launch(
        kernel,
        name=f"delta_{'channel' if per_channel else 'scalar'}_gradients",
        inputs={"inputs": inputs, "batch": batch, "swept": swept, "tables": tables},
        outputs={"out": out},
        programs=lanes * heads,
        warps=config.warps,
    )["out"]
    a_log, bias = jax.tree.map(lambda x: x.sum(0), (out.A_log, out.dt_bias))
    q, k = (key_gradient(*pair, batch, rule) for pair in ((inputs.q, out.q), (inputs.k, out.k)))
    return out._replace(q=q, k=k, A_log=a_log, dt_bias=bias)
