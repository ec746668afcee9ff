"""Launches the passes of the Hopper backward kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.backward.keys import batch_of_keys
from pallas_kernels.attention.backward.normalisers import Normalisers
from pallas_kernels.attention.backward.weights import BackwardInputs, QueryTerms
from pallas_kernels.attention.call import AttentionCall
from pallas_kernels.attention.hopper.backward.consumer import PassConsumer
from pallas_kernels.attention.hopper.backward.producer import PassProducer
from pallas_kernels.attention.hopper.backward.smem import PassGmem, PassSmem
from pallas_kernels.attention.hopper.backward.tiling import Pass, passes_of
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.common.indexing import iota
from pallas_kernels.mosaic_lib.launch import Role, in_one_warp, launch
from pallas_kernels.mosaic_lib.ring import CONSUMERS


def vjp(
    call: AttentionCall,
    operands: BackwardInputs,
    normalisers: Normalisers,
    terms: QueryTerms,
    batch: Batch,
) -> tuple[dict[str, Array], Array]:
    """Returns the gradients by name, and each query's mean; see `gradients.Passes`."""
    q, d_out, out = (
        x.reshape(call.tokens, call.heads, -1) for x in (operands.q, operands.d_out, terms.out)
    )
    queries, keys = (q, d_out), (operands.k, operands.v)
    common = {"gain": operands.gain, "normalisers": normalisers, "batch": batch}
    by_keys = batch_of_keys(batch, len(operands.k))

    first, *others = (Pass.of(call, wanted, len(operands.k)) for wanted in passes_of(call))
    inputs = {
        "held": queries,
        "streamed": keys,
        "by_tiles": batch,
        "terms": terms._replace(out=out),
    }
    mean = jax.ShapeDtypeStruct((call.heads * call.tokens,), jnp.float32)
    results = _launch(first, common | inputs, {"mean": mean})
    d, mean = results["gradients"], results["mean"]
    for tiling in others:
        inputs = {
            "held": keys,
            "streamed": queries,
            "by_tiles": by_keys,
            "terms": None,
            "mean": mean,
        }
        for name, x in _launch(tiling, common | inputs, {})["gradients"].items():
            if tiling.parts > 1:  # The kernel leaves the padding rows of partial sums unwritten.
                x = x.reshape(len(x), call.kv_heads, tiling.parts, -1).sum(axis=2)
                x = jnp.where((iota(len(x)) < by_keys.tokens)[:, None, None], x, 0)
            d[name] = x.astype(call.dtype)
    return d, results["mean"]


def _launch(tiling: Pass, inputs: dict[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
    programs, rows = current_device().sm_count, len(inputs["held"][0])
    dtype = tiling.call.dtype if tiling.parts == 1 else jnp.float32
    gradients = {
        name: jax.ShapeDtypeStruct((rows, tiling.heads * dim), dtype)
        for name, dim in tiling.gradient_dims.items()
    }

    def consumer(_: Array, number: Array, smem: PassSmem, **refs: Any) -> None:
        PassConsumer(tiling, smem, PassGmem(**refs), number).run()

    def producer(program: Array, _: Array, smem: PassSmem, **refs: Any) -> None:
        in_one_warp(lambda: PassProducer(tiling, smem, PassGmem(**refs), programs).run(program))

    return launch(
        [Role(consumer, warpgroups=CONSUMERS, registers=240), Role(producer, 1, registers=24)],
        name=f"hopper_attention_d{tiling.wanted}",
        inputs=inputs,
        outputs=outputs | {"gradients": gradients, "counter": jnp.zeros(4, jnp.int32)},
        smem=PassSmem.of(tiling),
        programs=programs,
    )
