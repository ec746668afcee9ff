"""The forms of MLA, each on any backend's attention.

Absorbed, a query is moved into the latent space and attends the cache's rows as they are. Expanded,
the rows are projected up into ordinary keys and values, which costs less for many queries.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import Mask
from pallas_kernels.batch.table import COMPUTED, END, START, Batch, owners
from pallas_kernels.common.indexing import cdiv, iota
from pallas_kernels.common.maths import widened
from pallas_kernels.mla.absorbed import MLAInputs, MLASteps, absorbed
from recurrent_jax.ops.attention import reference, tiled
from recurrent_jax.ops.mla.crossover import rows_to_expand
from recurrent_jax.ops.mla.streamed import streamed
from recurrent_jax.ops.packed import narrow_einsum, put, repeat, take

_GROUP_TOKENS = 256  # The most that a mixed batch absorbs at once.


def exact(operands: MLAInputs, batch: Batch, *, mask: Mask, scale: float, **_: Any) -> Array:
    """Runs the absorbed form in float32, as the `reference` backend. It has no workspace."""
    wide = dataclasses.replace(operands, q=widened(operands.q), up=widened(operands.up))
    steps = _XLA._replace(attend=reference.attention)
    return absorbed(steps, wide, batch, mask=mask, scale=scale).astype(operands.up.dtype)


def mixed(
    steps: MLASteps,
    operands: MLAInputs,
    batch: Batch,
    *,
    workspace: int,
    fits_all: bool,
    decode_tokens: int | None,
    mask: Mask,
    scale: float,
) -> Array:
    """Expands the requests that `rows_to_expand` picks, and absorbs the others in groups."""
    key_rows = rows_to_expand(operands, batch, mask, workspace, decode_tokens)
    options: dict[str, Any] = {"mask": mask, "scale": scale}
    out = steps.expanded(
        operands, batch, key_rows, workspace=workspace, fits_all=fits_all, **options
    )

    start, end = batch.rows(iota(batch.requests))
    left = jnp.where(key_rows > 0, 0, end - start)
    ends = jnp.cumulative_sum(left, dtype=jnp.int32, include_initial=True)
    size = min(len(out), _GROUP_TOKENS, workspace)

    def absorb_group(index: Array, out: Array) -> Array:
        group, rows = _group_batch(batch, ends - index * size, size)
        q = steps.absorb(operands.q, operands.up, operands.nope_dim, rows)
        latents, _ = steps.attend(operands.latent(q), group, with_lse=False, **options)
        return steps.project(latents, operands.up, operands.nope_dim, rows, out)

    return repeat(cdiv(ends[-1], size), absorb_group, out)


def _product(formula: str, a: Array, b: Array) -> Array:
    return narrow_einsum(formula, a, b).astype(a.dtype)


def _group_batch(batch: Batch, ends: Array, size: int) -> tuple[Batch, Array]:
    """Returns `size` of the absorbed tokens as a batch, and their packed rows and then −1.

    Args:
        ends: The running count of absorbed tokens, less those of earlier groups.
    """
    starts, earlier = jnp.clip(ends, 0, size), jnp.maximum(-ends[:-1], 0)
    fields = {START: starts, END: jnp.append(starts[1:], starts[-1:])}
    fields[COMPUTED] = batch.column(COMPUTED) + earlier
    group = dataclasses.replace(batch.with_fields(fields), longest=min(batch.longest, size))
    token = iota(size)
    request = jnp.minimum(owners(group, token), batch.requests - 1)
    rows = batch.field(START, request) + token - ends[request]
    return group, jnp.where(token < starts[-1], rows, -1)


def _absorb(q: Array, up: Array, nope_dim: int, rows: Array | None = None) -> Array:
    q = q if rows is None else take(q, rows, rows >= 0)
    nope, rope = jnp.split(q.astype(up.dtype), [nope_dim], axis=-1)
    return jnp.concatenate([_product("thn,lhn->thl", nope, up[..., :nope_dim]), rope], axis=-1)


def _project(
    latents: Array, up: Array, nope_dim: int, rows: Array | None = None, out: Array | None = None
) -> Array:
    values = _product("thl,lhv->thv", latents, up[..., nope_dim:])
    return values if rows is None or out is None else put(out, rows, rows >= 0, values)


_XLA = MLASteps(absorb=_absorb, attend=tiled.ragged, project=_project, expanded=streamed)
xla_absorbed, xla_mixed = functools.partial(absorbed, _XLA), functools.partial(mixed, _XLA)
