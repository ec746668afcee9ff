"""Gathers a request's keys and values, packed or paged, for the `reference` and `xla` backends."""

from jax import Array

from pallas_kernels.attention.problem import Inputs, key_rows
from pallas_kernels.batch import Batch
from recurrent_jax.ops.packed import float32, keep


def most_keys(inputs: Inputs, batch: Batch) -> int:
    """A static bound on the keys of one request."""
    if batch.page_size == 0:
        return len(inputs.k)
    return batch.pages_per_request * batch.page_size


def gather(
    inputs: Inputs, batch: Batch, request: Array, position: Array, wanted: Array
) -> tuple[Array, Array, Array]:
    """float32 keys and values at the wanted positions, zeros elsewhere, and which ones exist."""
    rows, present = key_rows(batch, request, position)
    if present is not None:
        wanted &= present

    def read(x: Array, scale: Array | None) -> Array:
        tile = keep(wanted, float32(x.at[rows].get(mode="clip")))
        return tile if scale is None else tile * scale[0]

    return read(inputs.k, inputs.k_scale), read(inputs.v, inputs.v_scale), wanted
