"""Sends the one-token requests of a prefill to the decode kernel, which moves states faster.

The batch's table is sorted into two on the device. The prefill kernels take one of them, and leave
the other's rows of the output alone. The decode kernel then fills those in.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch.table import COUNT, END, FIELDS, START, Batch
from pallas_kernels.common.backends import Backends, Implementation
from pallas_kernels.common.indexing import iota, tile_size
from pallas_kernels.common.tracing import Ref
from pallas_kernels.triton_lib.launch import launch
from pallas_kernels.triton_lib.tiles import Axis, store

_COLUMNS = 512  # The table's columns that are sorted at a time.


def mixed_backends(prefill: Backends, decode: Backends, *, least_bytes: int) -> Backends:
    """Gives each backend of `prefill` the help of the decode kernel, which must take `y`.

    That is two more launches, which pay only if a full batch's slots take over `least_bytes`.
    """
    run = functools.partial(_run, decode["pallas"].run, least_bytes)
    return {name: x._replace(run=functools.partial(run, x.run)) for name, x in prefill.items()}


def _pays(batch: Batch, pool: Array, least_bytes: int) -> bool:
    return batch.requests > 1 and batch.requests * (pool.nbytes // len(pool)) > least_bytes


def _run(
    decode: Implementation,
    least_bytes: int,
    prefill: Implementation,
    inputs: Any,
    pool: Array,
    batch: Batch,
    **options: Any,
) -> Any:
    if not _pays(batch, pool, least_bytes):
        return prefill(inputs, pool, batch, **options)
    longer, decodes = separate(batch)
    y, pool = prefill(inputs, pool, longer, **options)
    return decode(inputs, pool, decodes, y=y, **options)


def separate(batch: Batch) -> tuple[Batch, Batch]:
    """Returns the batches of the requests with several tokens, and of those with one.

    The requests keep their order and their rows. Neither batch has a page table or a slot table.
    """
    width = batch.requests + 1
    size = tile_size(width, most=_COLUMNS)

    def gather(batch: Batch, table: Ref, *, decodes: bool) -> None:
        def copy(i: Array, count: Array) -> Array:
            request = jnp.minimum(i * size + iota(size), batch.requests)
            fields = [batch.field(field, request) for field in range(FIELDS)]
            tokens = fields[END] - fields[START]
            kept = tokens == 1
            if not decodes:
                # `find_tile` needs a request at the first row, so that one stays, if only empty.
                fields[END] = jnp.where(kept, fields[START], fields[END])
                kept = (tokens > 1) | (request == 0)
            counts = count + jnp.cumsum(kept.astype(jnp.int32), dtype=jnp.int32)
            for field, value in enumerate(fields):
                if field != COUNT:
                    store(table, Axis(field * width + counts - 1, kept), value=value)
            return jnp.max(counts)

        def pad(i: Array, count: Array) -> Array:
            """Writes the count, and copies the batch's empty last column into the unused ones."""
            column = i * size + iota(size)
            for field in range(FIELDS):
                value = count if field == COUNT else batch.field(field, batch.requests)
                wanted = (column < width) & ((column >= count) | (field == COUNT))
                store(table, Axis(field * width + column, wanted), value=value)
            return count

        zero, steps = jnp.int32(0), jnp.int32(pl.cdiv(width, size))
        lax.fori_loop(zero, steps, pad, lax.fori_loop(zero, steps, copy, zero))

    def kernel(program: Array, batch: Batch, tables: list[Ref]) -> None:
        for i, table in enumerate(tables):
            pl.when(program == i)(functools.partial(gather, batch, table, decodes=i == 1))

    # The tables do not depend on the layer, so XLA makes them once for all unrolled layers.
    tables = launch(
        kernel,
        name="separate_decodes",
        inputs={"batch": Batch(batch.table, requests=batch.requests)},
        outputs={"tables": [jax.ShapeDtypeStruct((FIELDS * width,), jnp.int32)] * 2},
        programs=2,
        warps=4,
    )["tables"]
    longer, decodes = (
        dataclasses.replace(batch, table=x, pages_per_request=0, blocks_per_request=0)
        for x in tables
    )
    return longer, decodes
