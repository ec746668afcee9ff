"""Gathers keys, values and biases, packed or paged, for the `reference` and `xla` backends."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import AttentionInputs, key_rows
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.maths import widened
from recurrent_jax.ops.packed import einsum, keep, take


def gather(
    inputs: AttentionInputs, batch: Batch, request: Array, position: Array, wanted: Array
) -> tuple[Array, Array, Array]:
    """Returns float32 keys and values, zero where unwanted or absent, and a mask of the rest."""
    rows, present = key_rows(batch, request, position)
    if present is not None:
        wanted &= present

    def read(x: Array, columns: tuple[int, int], scale: Array | None = None) -> Array:
        tile = keep(wanted, widened(x.at[rows].get(mode="clip")[..., slice(*columns)]))
        return tile if scale is None else tile * scale[0]

    k = read(inputs.k, (0, inputs.own_dim), inputs.k_scale)
    if inputs.shared_k is not None:
        shared = read(inputs.shared_k, (0, inputs.shared_k.shape[-1]))
        k = jnp.concatenate([k, jnp.repeat(shared, k.shape[1], axis=1)], axis=-1)
    v = read(inputs.k if inputs.v is None else inputs.v, inputs.v_columns, inputs.v_scale)
    return k, v, wanted


def bias(inputs: AttentionInputs, rows: Array, valid: Array, distance: Array) -> Array | None:
    """Returns the relative bias as float32 `[query, head, key]`, for distances `[query, key]`."""
    if inputs.rel is None:
        return None
    rel, index = take(inputs.rel, rows, valid), jnp.clip(distance, 0, inputs.extent - 1)
    if inputs.rel_proj is None:
        logits = widened(jnp.take_along_axis(rel, index[:, None], axis=2, mode="clip"))
    else:
        logits = einsum("qhf,fqk->qhk", rel, inputs.rel_proj[:, index], like=rel)
    return jnp.where((index == distance)[:, None], logits, 0)
