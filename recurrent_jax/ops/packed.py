"""Reads and writes pools and packed rows in `jax.numpy`, for `reference` and `xla`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch.table import Batch, Slots, owners
from pallas_kernels.common.indexing import cdiv, iota
from pallas_kernels.common.maths import widened
from recurrent_jax.ops.varying import vary

_Carry = TypeVar("_Carry")
_GROUP = 8


def keep(mask: Array, x: Array, otherwise: Array | int = 0) -> Array:
    """Zeroes or replaces `x` where `mask`, over its leading axes, is false. A product keeps NaN."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x, otherwise)


def with_nan(out: Array, rows: Array | None) -> Array:
    """Returns `out` with NaN in the flagged `rows` of its first axis."""
    return (
        out if rows is None else jnp.where(jnp.expand_dims(rows, range(1, out.ndim)), jnp.nan, out)
    )


def take(x: Array, rows: Array, valid: Array) -> Array:
    """Gathers the valid rows of `x`, and zeros for the others, whose indices may be anything."""
    return keep(valid, jnp.take(x, rows, axis=0, mode="clip"))


def put(x: Array, rows: Array, valid: Array, values: Array) -> Array:
    """Scatters `values` into the valid rows of `x`, and drops the others."""
    return x.at[jnp.where(valid, rows, len(x))].set(values.astype(x.dtype), mode="drop")


def put_histories(pool: Array, slots: Array, valid: Array, values: Array) -> Array:
    """Scatters as `put` does into a conv pool, whose slots may have more rows than `values`."""
    place = jnp.where(valid, slots, len(pool)), slice(values.shape[1])
    return pool.at[place].set(values.astype(pool.dtype), mode="drop")


def read_states(pool: Array, slots: Slots) -> Array:
    return take(pool, slots.source, slots.resumes)


def write_states(pool: Array, slots: Slots, states: Array) -> Array:
    return put(pool, slots.target, slots.live, states)


def every_request(batch: Batch) -> Array:
    return jnp.arange(batch.requests, dtype=jnp.int32)


def repeat(count: Array, body: Callable[[Array, _Carry], _Carry], carry: _Carry) -> _Carry:
    """Runs a loop whose length is known only on the device."""
    first, carry = vary((jnp.int32(0), carry), like=count)
    result: _Carry = lax.fori_loop(first, count.astype(jnp.int32), body, carry)
    return result


def scan_some(
    body: Callable[[_Carry, Any], tuple[_Carry, Any]], carry: _Carry, tree: Any, scanned: Any
) -> tuple[_Carry, Any]:
    """Scans over the leaves of `tree` that `scanned` flags. `body` gets the others whole."""
    leaves, structure = jax.tree.flatten(tree)
    pieces = [x if flag else None for x, flag in zip(leaves, jax.tree.leaves(scanned), strict=True)]

    def step(carry: _Carry, own: list[Array | None]) -> tuple[_Carry, Any]:
        merged = (x if piece is None else piece for x, piece in zip(leaves, own, strict=True))
        return body(carry, jax.tree.unflatten(structure, merged))

    return lax.scan(step, carry, pieces)


def has_tokens(inputs: Any) -> Any:
    """Flags the operands of a recurrence that have token axes, as opposed to the parameters."""
    return jax.tree.map(lambda _: False, inputs).map_tokens(lambda _: True)


def over_requests(batch: Batch, body: Callable[[Array, _Carry], _Carry], carry: _Carry) -> _Carry:
    """Calls `body` on a few requests at a time, up to the last that has tokens.

    The final group is filled up with the table's last column, which is empty.
    """
    size = min(_GROUP, batch.requests)

    def group(i: Array, carry: _Carry) -> _Carry:
        return body(jnp.minimum(i * size + iota(size), batch.requests), carry)

    return repeat(cdiv(batch.count, size), group, carry)


def blank_output(batch: Batch, like: Array) -> Array:
    """An output of packed rows in which no request has been served yet; see `Batch.blank`."""
    rows = iota(len(like))
    blank = keep(rows < batch.tokens, batch.blank(owners(batch, rows))).astype(like.dtype)
    return jnp.zeros_like(like) + jnp.expand_dims(blank, range(1, like.ndim))


def without_padding(batch: Batch, x: Array) -> Array:
    """Zeroes the padding rows of `x`, from which NaN would reach the parameters' gradients."""
    return keep(iota(len(x)) < batch.tokens, x)


class RequestTiles(NamedTuple):
    """A cut of each request's rows into tiles of its own, as many as the capacity could need.

    A loop over the tiles has a static length, which reverse-mode differentiation needs.
    """

    request: Array  # [tiles]. Spare tiles get the table's last column, which is empty.
    rows: Array  # [tiles, size]
    valid: Array
    places: Array  # [tokens]: each row's place in the flattened tiles; −1 for padding.

    @classmethod
    def of(cls, batch: Batch, tokens: int, size: int) -> "RequestTiles":
        most = min(
            (tokens + batch.requests * (size - 1)) // size,
            batch.requests * -(-batch.longest // size),
        )
        start, end = batch.rows(iota(batch.requests + 1))
        counts = cdiv(end - start, size)
        passed = jnp.cumsum(counts, dtype=jnp.int32)
        offset = start - (passed - counts) * size
        request = jnp.searchsorted(passed[:-1], iota(most), side="right", method="scan_unrolled")
        rows = offset[request, None] + iota(most * size).reshape(most, size)
        row = iota(tokens)
        places = jnp.where(row < batch.tokens, row - offset[owners(batch, row)], -1)
        return cls(request, rows, rows < end[request, None], places)

    def split(self, x: Array) -> Array:
        return take(x, self.rows, self.valid)

    def join(self, tiles: Array) -> Array:
        return take(lax.collapse(tiles, 0, 2), self.places, self.places >= 0)


def split_time(x: Array, size: int) -> Array:
    """Reshapes `[time, ...]` to `[tiles, size, ...]`, and pads the last tile with zeros."""
    padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(-1, size, *x.shape[1:])


def _precision(like: Array) -> lax.Precision:
    return lax.Precision.HIGHEST if like.dtype.itemsize >= 4 else lax.Precision.DEFAULT


def einsum(formula: str, *operands: Array, like: Array) -> Array:
    """Multiplies in float32. A GPU may use TF32 only if `like` is a 16-bit array."""
    return jnp.einsum(formula, *widened(operands), precision=_precision(like))


def narrow_einsum(formula: str, a: Array, b: Array) -> Array:
    """Multiplies in the operands' dtype, and accumulates in float32.

    A CPU widens them first, which changes no product. Without AVX-512, JAX 0.12.1 aborts the
    process when it compiles some transposes of bfloat16, such as one of 5 or 6 rows.
    """
    precision = _precision(a)

    def multiply(a: Array, b: Array) -> Array:
        return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=jnp.float32)

    return lax.platform_dependent(
        a, b, cpu=lambda *both: multiply(*widened(both)), default=multiply
    )
