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
from pallas_kernels.delta.channel_gradients import channel_gradients
from pallas_kernels.delta.chunks import Chunking
from pallas_kernels.delta.inputs import Inputs, Rule
from pallas_kernels.delta.prefill import choose_config
from pallas_kernels.delta.prepare import prepare
from pallas_kernels.delta.scalar_gradients import scalar_gradients
from pallas_kernels.delta.scan import Config
from pallas_kernels.delta.sweeps import Sweeps
from pallas_kernels.tiles import iota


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

    if inputs.per_channel:
        d = channel_gradients(inputs, batch, swept, config, rule)._replace(v=d_v)
    else:
        d_q, d_k, d_g, d_beta = scalar_gradients(inputs, batch, swept, config, rule)
        d_gate, *of_parameters = pull(
            rule.log_decay, d_g, inputs.gate, inputs.A_log, inputs.dt_bias
        )
        d = Inputs(d_q, d_k, d_v, d_gate, d_beta, *of_parameters)
    d = d._replace(beta=pull(rule.strength, d.beta, inputs.beta)[0])
    return jax.tree.map(lambda d, x: d.astype(x.dtype), d, inputs), d_initial, None
