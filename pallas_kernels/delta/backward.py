"""The delta rule's backward pass, from its inputs alone.

The chunks are prepared again, two scans run over them (`sweeps`), and a last kernel takes blocks
of tokens side by side (`blocks`). Sums over programs are left to XLA, so no result depends on the
order in which programs run.
"""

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
from pallas_kernels.delta.prefill import choose_config
from pallas_kernels.delta.prepare import prepare
from pallas_kernels.delta.scalar_gradients import ScalarGradients
from pallas_kernels.delta.scan import Config
from pallas_kernels.delta.sweeps import Sweeps
from pallas_kernels.launch import Ref, launch
from pallas_kernels.schedule import fill_rows, for_each
from pallas_kernels.tiles import Axis, block, divide, iota, tile_size


def choose_configs(inputs: Inputs, batch: Batch, rule: Rule) -> tuple[Config, Config, BlockConfig]:
    scan = choose_config(inputs, batch, rule)
    if inputs.v.dtype == jnp.float32:
        return scan, scan, BlockConfig(tokens=16, channels=32, values=32, warps=4, stages=1)
    tokens = 32 if inputs.per_channel else 64
    return scan, scan, BlockConfig(tokens, channels=64, values=128, warps=4, stages=1)


def backward(
    arrays: tuple[Inputs, Array, Batch], _: None, cotangents: tuple[Array, Array], *, rule: Rule
) -> tuple[Inputs, Array, None]:
    """The cotangents of `prefill`'s arrays, where request i has slot i."""
    (inputs, initial, batch), (d_output, d_final) = arrays, cotangents
    replay, reverse, config = choose_configs(inputs, batch, rule)
    chunks, blocks = (Chunking(size, shifts=False) for size in (replay.chunk, config.tokens))
    sweeps = Sweeps(inputs, batch, prepare(inputs, batch, chunks, rule), chunks, blocks, rule)
    error, entering = sweeps.forwards(initial, replay)
    d_v, d_leaving, d_initial = sweeps.backwards(d_output, d_final, reverse)
    swept = Swept(d_output, d_v, error, entering, d_leaving)

    def pull(activation: Callable[..., Array], d: Array, raw: Array, *parameters: Any) -> Any:
        """Through the activation of a scalar for each token and head. Padding may hold NaN."""
        used = (iota(len(raw)) < batch.tokens)[:, None]
        wide = jax.tree.map(lambda x: x.astype(jnp.float32), (jnp.where(used, raw, 0), *parameters))
        return jax.vjp(activation, *wide)[1](jnp.where(used, d, 0))

    d = _block_gradients(inputs, batch, swept, config, rule)._replace(v=d_v)
    if not inputs.per_channel:
        gate, a_log, bias = pull(rule.log_decay, d.gate, inputs.gate, inputs.A_log, inputs.dt_bias)
        d = d._replace(gate=gate, A_log=a_log, dt_bias=bias)
    d = d._replace(beta=pull(rule.strength, d.beta, inputs.beta)[0])
    return jax.tree.map(lambda d, x: d.astype(x.dtype), d, inputs), d_initial, None


def _block_gradients(
    inputs: Inputs, batch: Batch, swept: Swept, config: BlockConfig, rule: Rule
) -> Inputs:
    """The gradients of all but v. Those of β and of a scalar gate are of the activated values."""
    (tokens, key_heads, key_dim), heads = inputs.k.shape, inputs.v.shape[1]
    blocks, per_channel = Chunking(config.tokens, shifts=False), inputs.per_channel
    lanes, group = blocks.lanes(batch, tokens), heads // key_heads

    def kernel(
        program: Array, inputs: Inputs, batch: Batch, swept: Swept, tables: Any, out: Inputs
    ) -> None:
        lane, key_head = divide(program, key_heads)
        columns = block(0, tile_size(key_dim), key_dim)

        def clear_padding(ref: Ref, head: Array) -> None:
            fill_rows(ref, batch.tokens, tokens, head, columns, lane=lane, lanes=lanes)

        def value_head(member: Array) -> None:
            head = key_head * group + member

            def run(item: Array, rows: Axis) -> None:
                kind = ChannelGradients if per_channel else ScalarGradients
                kind(inputs, rule, item, rows, swept, config, out, head).store(tables)

            blocks.visit(batch, tokens, lane, run)
            if per_channel:
                clear_padding(out.gate, head)

        # One program takes a key head's value heads in turn, and adds up their shares in the cache.
        for_each(0, 1, group, value_head, most=group)
        clear_padding(out.q, key_head)
        clear_padding(out.k, key_head)

    keys = jax.ShapeDtypeStruct(inputs.k.shape, inputs.k.dtype)
    scalars = jax.ShapeDtypeStruct((tokens, heads), jnp.float32)
    out, tables = Inputs(keys, keys, None, scalars, scalars, None, None), None
    if per_channel:  # Each block writes its share of a parameter's gradient.
        sums = jnp.zeros((blocks.capacity(batch, tokens), heads, key_dim), jnp.float32)
        a_log, bias = jax.tree.map(lambda _: sums, (inputs.A_log, inputs.dt_bias))
        gate = jax.ShapeDtypeStruct(inputs.gate.shape, inputs.gate.dtype)
        out = out._replace(gate=gate, A_log=a_log, dt_bias=bias)
        tables = span_tables(inputs, rule, config.tokens)
    out = launch(
        kernel,
        name=f"delta_{'channel' if per_channel else 'scalar'}_gradients",
        inputs={"inputs": inputs, "batch": batch, "swept": swept, "tables": tables},
        outputs={"out": out},
        programs=lanes * key_heads,
        warps=config.warps,
        stages=config.stages,
    )["out"]
    a_log, bias = jax.tree.map(lambda x: x.sum(0), (out.A_log, out.dt_bias))
    return out._replace(A_log=None if a_log is None else a_log.sum(1), dt_bias=bias)
