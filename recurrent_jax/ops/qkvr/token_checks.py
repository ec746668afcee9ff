"""Checks the values of a `TokenMetadata`, which no planner has seen.

One list of faults serves both cases. Concrete arrays are checked in NumPy, and the first fault is
an error. Traced arrays are checked on the device, where a fault stops its request.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.batch.tokens import CONV_SLOT, REQUEST, SLOT, Tokens
from pallas_kernels.qkvr.inputs import QKVRSizes
from recurrent_jax.plans.metadata import first_where, integer_array
from recurrent_jax.plans.tokens import TokenMetadata


def refuse_faults(metadata: TokenMetadata, sizes: QKVRSizes) -> None:
    """Raises a `ValueError` for the first fault in concrete metadata."""
    arrays = {
        name: integer_array(name, values, 1 + (name == "conv_table")).astype(np.int64)
        for name, values in metadata._asdict().items()
    }
    for field, faulty, cause in _faults(np, sizes, **arrays):
        if (row := first_where(faulty)) is not None:
            raise ValueError(f"plan.{field}[{row}] is {arrays[field][row]}, {cause}")


def stop_faults(tokens: Tokens, sizes: QKVRSizes) -> tuple[Tokens, Array]:
    """Returns the metadata with −1 for the slots of every faulty request, and those tokens."""
    arrays = list(tokens.arrays)
    fields = [*arrays[:-1], arrays[-1].reshape(tokens.requests, -1)]
    faults = [faulty for _, faulty, _ in _faults(jnp, sizes, *fields)]
    faulty, request = jnp.stack(faults).any(axis=0), arrays[REQUEST]
    # Padding rows name request 0 too, and are told apart by their slots.
    writes = (arrays[CONV_SLOT] >= 0) | (arrays[SLOT] >= 0)
    stopped = faulty | writes & (_count(jnp, request, jnp.where(faulty, request, -1)) > 0)
    for field in (CONV_SLOT, SLOT):
        arrays[field] = jnp.where(stopped, -1, arrays[field])
    return dataclasses.replace(tokens, arrays=tuple(arrays)), stopped


def _faults(
    xp: Any,
    sizes: QKVRSizes,
    positions: Any,
    seq_idx: Any,
    query_start: Any,
    conv_slots: Any,
    attention_slots: Any,
    conv_table: Any,
) -> Iterator[tuple[str, Any, str]]:
    """Yields each kind of fault: the field to blame, the tokens that have it, and its cause.

    A token with a negative conv slot reads nothing, so only its attention slot is checked.
    """
    (requests, width), size = conv_table.shape, sizes.conv_page_size
    row, convolved = xp.arange(sizes.tokens, dtype=positions.dtype), conv_slots >= 0
    request = seq_idx[:, None]

    for field, slots, cache, limit in (
        ("conv_slots", conv_slots, "conv_cache", sizes.conv_pages * size),
        ("attention_slots", attention_slots, "k_cache", sizes.slots),
    ):
        yield field, slots >= limit, f"past the {limit} slots of {cache}"
    yield "positions", convolved & (positions < 0), "but must not be negative"
    unknown = (seq_idx < 0) | (seq_idx >= requests)
    yield "seq_idx", convolved & unknown, f"but conv_table has {requests} rows"
    outside = (query_start < 0) | (query_start > row)
    yield "query_start", convolved & outside, "but must be from 0 to the token's own row"

    # What each token's taps read, as [token, tap]. Tap 0 is the token itself.
    back = xp.arange(sizes.taps, dtype=row.dtype)[None]
    position, source = positions[:, None] - back, row[:, None] - back
    read = convolved[:, None] & (position >= 0)
    in_step = source >= query_start[:, None]
    source = xp.maximum(source, 0)
    foreign = read & in_step & ((seq_idx[source] != request) | (positions[source] != position))
    cause = "but the rows from there to the token are not consecutive positions of its request"
    yield "query_start", foreign.any(axis=1), cause

    page = conv_table[xp.clip(request, 0, requests - 1), xp.clip(position // size, 0, width - 1)]
    slot = xp.where((page >= 0) & (page < sizes.conv_pages), page * size + position % size, -1)
    misplaced = conv_slots != slot[:, 0]
    yield "conv_slots", convolved & misplaced, "but conv_table puts the token's position elsewhere"
    cached = read & ~in_step
    cause = "but conv_table has no page of conv_cache for the positions just before it"
    yield "positions", (cached & (slot < 0)).any(axis=1), cause

    # Tokens run in any order, so no slot may be written twice, or both read and written.
    written, history = xp.where(misplaced, -1, conv_slots), xp.where(cached, slot, -1)
    for field, slots in (("conv_slots", written), ("attention_slots", attention_slots)):
        yield field, _count(xp, slots, slots) > 1, "which another token also writes"
    cause = "which holds conv history that this step reads"
    yield "conv_slots", _count(xp, written, history.ravel()) > 0, cause
    cause = "but this step overwrites the conv history before it"
    yield "positions", (_count(xp, history, written) > 0).any(axis=1), cause


def _count(xp: Any, values: Any, among: Any) -> Any:
    """Counts how often each value occurs in the vector `among`; 0 for a negative value."""
    ordered, options = xp.sort(among), {} if xp is np else {"method": "scan_unrolled"}
    first, end = (xp.searchsorted(ordered, values, side, **options) for side in ("left", "right"))
    return xp.where(values >= 0, end - first, 0)
