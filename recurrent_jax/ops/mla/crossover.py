"""Chooses the cheaper form of MLA for each request, on the device.

Costs are for one head, in multiply-adds at the rate of a large matrix product. The constants
are fitted to both forms' times on an H100, at the sizes of Dots3 NOTE and DeepSeek-V3.
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import Mask
from pallas_kernels.batch.table import COMPUTED, Batch
from pallas_kernels.common.indexing import div, iota
from pallas_kernels.mla.absorbed import MLAInputs

_LATENT_ATTENTION = 1.0  # The cost of a multiply-add in absorbed attention.
_PROJECTION = 5.0  # That of one in the absorbed form's two small products.
_START_KEYS = 384  # An absorbed token's attention starts and ends in the time of so many keys.
_ROUND_TRIP = 350  # The cost of writing an element of an expanded key, and of reading it back.
_TILE = 128  # Expanded attention pays for whole tiles of so many queries and keys.


def rows_to_expand(
    operands: MLAInputs, batch: Batch, mask: Mask, workspace: int, decode_tokens: int | None
) -> Array:
    """Returns the keys that each request's queries see, or 0 for one that should be absorbed.

    Those are the requests of at most `decode_tokens` new tokens, or by default those that cost less
    so; and any with holes, or with more keys than the workspace holds.
    """
    (start, end), computed = batch.rows(iota(batch.requests)), batch.column(COMPUTED)
    new = end - start
    low, high = mask.visible_range(computed, computed + new - 1, computed + new)
    keys = high - low
    if decode_tokens is None:
        wanted = (new > 1) & _is_cheaper_expanded(operands, mask, new, keys)
    else:
        wanted = new > decode_tokens
    return jnp.where(wanted & (keys <= workspace) & ~_has_holes(batch, mask, low, high), keys, 0)


def _is_cheaper_expanded(operands: MLAInputs, mask: Mask, new: Array, keys: Array) -> Array:
    rank, _, up_dim = operands.up.shape
    new, keys = new.astype(jnp.float32), keys.astype(jnp.float32)
    seen = keys - (new - 1) / 2  # By the average query.
    if mask.behind is not None:
        seen = jnp.minimum(seen, mask.behind + 1)

    def in_tiles(size: Array) -> Array:
        return jnp.ceil(size / _TILE) * _TILE

    latent_pairs = new * (seen + _START_KEYS)
    pairs = in_tiles(new) * in_tiles(jnp.minimum(keys, seen + _TILE))
    absorbed = _PROJECTION * new * rank * up_dim
    absorbed += _LATENT_ATTENTION * latent_pairs * (2 * rank + operands.rope_dim)
    expanded = keys * (rank + _ROUND_TRIP) * up_dim + pairs * (up_dim + operands.rope_dim)
    return expanded < absorbed


def _has_holes(batch: Batch, mask: Mask, low: Array, high: Array) -> Array:
    """Flags each request with a key from `low` up to `high` in a hole, or past the page table."""
    most = mask.span(batch.longest, batch.most_cached)
    column = div(low[:, None], batch.page_size) + iota(most // batch.page_size + 2)
    position, request = column * batch.page_size, iota(batch.requests)[:, None]
    return jnp.any((position < high[:, None]) & ~batch.cache_rows(request, position)[1], axis=1)
